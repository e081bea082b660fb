"""A file that names no release of Keras: its release is an open fact only where it matters."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from cudnn_convert.checkpoint.builder import Builder
from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.errors import UsageError
from cudnn_convert.frameworks.keras.file.model import KerasFile
from cudnn_convert.graph.layers import Placeholder
from cudnn_convert.graph.nodes import LayerCall, Loop, Primitive, all_nodes

_CANDIDATES = {
    2: ("2.15", "2.9", "2.4", "2.3.1", "2.2.4", "2.2.2"),
    3: ("3.15", "3.16", "3.10", "3.8", "3.7", "3.5", "3.4", "3.3"),
}
"""One release for each set of rules in this package. The first is that of most files."""
_FOUND_IN = (
    "keras.__version__ where the model was saved. The file names none, and the releases "
    "compute this model differently, mostly by their rules for masks"
)


def with_release(
    document: KerasFile, facts: Facts, build: Callable[[KerasFile], Builder]
) -> KerasFile:
    """Builds the model by the rules of each release, and asks if the graphs differ."""
    if "." in document.version:
        return document
    about, candidates = facts.about(""), _CANDIDATES[document.major]
    version = about.given("keras_version")
    if version is None:
        graphs = (computation(build(replace(document, version=each))) for each in candidates)
        first = next(graphs)
        if all(graph == first for graph in graphs):
            return document
        version = about.ask("keras_version", candidates, _FOUND_IN)
    if not version.startswith(f"{document.major}."):
        raise UsageError(f"keras_version={version} contradicts the file, of Keras {document.major}")
    return replace(document, version=version)


def computation(builder: Builder) -> list[object]:
    """What the outputs depend on, without the names, which unused nodes may have shifted."""
    terms: dict[str, object] = {
        x.name: (a.dtype, a.shape, a.tobytes()) for x, a in builder.literals.items()
    }
    for node in all_nodes(builder.nodes):
        kind: object
        if isinstance(node, Primitive):
            kind = node.kind, repr(node.attributes)
        elif isinstance(node, Loop):
            kind = node.backwards  # its body follows from its layer alone
        elif isinstance(node, LayerCall) and isinstance(node.layer, Placeholder):
            kind = node.layer.name
        else:
            continue  # the layer's expansion follows
        term = hash((kind, *(x and terms.get(x.name, x.name) for x in node.inputs)))
        terms |= {y.name: (term, index) for index, y in enumerate(node.outputs)}
    return [*builder.failures, *(terms[value.name] for value in builder.outputs)]
