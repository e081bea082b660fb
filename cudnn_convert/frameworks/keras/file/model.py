"""A Keras model as a tree of layers, the same whichever version and container it came from."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from cudnn_convert.checkpoint.checkpoint import ParsedFile
from cudnn_convert.core.notes import Note
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.keras import METADATA
from cudnn_convert.frameworks.keras.file.classes import CODE_LAYERS
from cudnn_convert.frameworks.keras.file.extras import Extras
from cudnn_convert.frameworks.keras.read.cells import Defaults
from cudnn_convert.rnn.stack import Stack


@dataclass(frozen=True)
class KerasPort:
    """A tensor in a functional model: one output of one call of a layer. All count from 0."""

    layer: str
    call: int = 0
    output: int = 0
    spec: Any = field(default=None, compare=False)
    """The shape and dtype, where Keras 3 recorded them."""


@dataclass
class Call:
    """One use of a layer. A `KerasPort` stands wherever a tensor was passed.

    A recurrent layer's states are always in `kwargs["initial_state"]`, as a flat list.
    """

    args: list[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def inputs(self) -> list[KerasPort]:
        """The tensors among the positional arguments."""
        return ports_in(self.args)

    @property
    def ports(self) -> list[KerasPort]:
        return ports_in([self.args, self.kwargs])


@dataclass(eq=False, repr=False)
class KerasWeight:
    role: str
    """Keras's name for it (`kernel`); in an opaque layer, the same as `name`."""
    tensor: Tensor
    name: str = ""
    """Its dataset: an entry of `weight_names`, or in Keras 3's tree the path below its layer."""
    position: int = 0
    """Its place among the datasets of its group."""
    slots: dict[str, Tensor] = field(default_factory=dict)
    """During a rewrite, what the optimizer keeps for it, such as Adam's `m` and `v`."""

    def moved_to(self, name: str) -> None:
        """Follows it into an output, whose reader will know an opaque weight by that name."""
        self.role, self.name = name if self.role == self.name else self.role, name


@dataclass(eq=False, repr=False)
class KerasLayer:
    """A layer, a wrapper, a cell or a model."""

    class_name: str
    """Empty where no config says it. Every functional model is `Functional`."""
    name: str
    config: dict[str, Any] = field(default_factory=dict)
    """Without the name and the layers inside. An input's shape is always `batch_shape`,
    and a plain dtype policy is its name."""
    builtin: bool = True
    """Whether it is one of Keras's own classes that `classes.py` knows. Others are opaque."""
    envelope: dict[str, Any] = field(default_factory=dict)
    """What stood beside its config: `module`, `registered_name`, `build_config`."""
    weights: list[KerasWeight] = field(default_factory=list)
    """Its own, in the order of their creation."""
    layers: list[KerasLayer] = field(default_factory=list)
    """A model's layers; TimeDistributed's layer; Bidirectional's forward and backward layers;
    RNN's cell; StackedRNNCells's cells. A Sequential of known shape starts with an InputLayer."""
    calls: list[Call] = field(default_factory=list)
    """In a functional model. Input layers have none."""
    inputs: Any = None
    """Of a functional model: a `KerasPort`, or a list or dict of them."""
    outputs: Any = None
    found: list[KerasLayer] = field(default_factory=list)
    """Of an opaque layer: the layers that the names of its weights show, holding those weights."""
    origin: Literal["config", "group", "weights"] = "config"
    """What tells its class. Without a config, nothing tells its settings."""
    is_half: bool = False
    """Of a layer without a config: whether it is a half of a Bidirectional. Its `go_backwards`
    then says only which half, because the wrapped layer may itself have run backwards."""
    shown: dict[str, Any] = field(default_factory=dict)
    """Of a layer without a config: the settings that `KerasFile.evidence` shows."""
    labels: dict[str, str] = field(default_factory=dict)
    """Of an opaque layer in Keras 3's tree: the names of the layers in it, by their groups."""
    same_as: KerasLayer | None = None
    """The earlier layer, in another nested model, whose very weights it has."""
    takes_name: bool = True
    """In Keras 3.10 and before, an operation that has settings takes no name."""
    path: str = ""
    """The names of the models around it and its own; a wrapped layer has its wrapper's path."""
    stacks: list[Stack] = field(default_factory=list)
    """What a recurrent layer computes: one stack, or one per cell of StackedRNNCells. A
    Bidirectional has one if its halves are alike; if not it has none, and they have theirs."""

    @property
    def kind(self) -> str:
        """The class, if it is a known one."""
        return self.class_name if self.builtin else ""

    @property
    def is_model(self) -> bool:
        return self.kind in ("Functional", "Sequential")

    @property
    def is_operation(self) -> bool:
        """One of `keras.ops`, which Keras 3 lists among a functional model's layers."""
        return str(self.envelope.get("module")).startswith(("keras.src.ops", "keras.ops"))

    @property
    def is_custom(self) -> bool:
        """Opaque, and neither an operation, a Lambda nor a BatchNormalization with renorm."""
        is_known = self.builtin or self.class_name in (*CODE_LAYERS, "BatchNormalization")
        return not (is_known or self.is_operation)

    @property
    def states_input(self) -> bool:
        return any(layer.kind == "InputLayer" for layer in self.layers)

    @property
    def halves(self) -> list[KerasLayer]:
        """A Bidirectional's two layers, or else the layer itself."""
        return self.layers if self.kind == "Bidirectional" else [self]

    @property
    def returns_sequences(self) -> bool:
        return bool(self.halves[0].config.get("return_sequences"))

    @property
    def uses_hard_sigmoid(self) -> bool:
        return '"hard_sigmoid"' in json.dumps(self.config)

    @property
    def built_shape(self) -> Any:
        """The shape of the input that it was built for, where the config records one."""
        built = self.envelope.get("build_config")
        return built.get("input_shape") if isinstance(built, dict) else None

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Its own weights by role."""
        return {weight.role: weight.tensor for weight in self.weights}

    def by_name(self) -> dict[str, KerasLayer]:
        return {layer.name: layer for layer in self.layers}

    def all_weights(self) -> list[KerasWeight]:
        """Its own and those of every layer below it."""
        return [weight for layer in self.walk() for weight in layer.weights]

    def walk(self) -> Iterator[KerasLayer]:
        """Itself and all below it, parents first."""
        yield self
        for layer in (*self.layers, *self.found):
            yield from layer.walk()


@dataclass(eq=False, repr=False)
class KerasFile(ParsedFile):
    """What `Checkpoint.document` is for a Keras source."""

    model: KerasLayer
    """Without a config, an opaque layer of no class."""
    container: Literal["legacy", "store"]
    """Weights in lists by layer name, as in Keras 2, or in a tree by class, as in Keras 3."""
    version: str
    defaults: Defaults
    """Of the Keras that built the model; `hard_sigmoid_slope` holds for every layer in it."""
    major: int
    has_config: bool = True
    states_generation: bool = True
    """A .weights.h5 has no version, and Keras 2 has written that form too."""
    evidence: str = ""
    """The file that gives the config or the layers' `shown`, if it is not the source itself."""
    training: str = ""
    """What the file holds for going on with training, in words."""
    compile_config: dict[str, Any] | None = None
    """For an output: its optimizer, loss and metrics, in the form of its container."""
    optimizer_state: list[Tensor] = field(default_factory=list)
    """For an output: the optimizer's variables, in the order in which its Keras loads them."""
    backend: str = "tensorflow"
    from_keras_1: bool = False
    """Its config and weights were translated, and its `version` is that of the first Keras 2."""
    notes: list[Note] = field(default_factory=list)
    """What reading it has changed."""
    stated: dict[str, dict[str, Any]] = field(default_factory=dict)
    """What a weights-only file of ours says about its recurrent layers, by path."""
    assets: dict[str, Callable[[], memoryview]] = field(default_factory=dict)
    """A .keras archive's further members: vocabularies, and what an application added."""
    metadata: dict[str, Any] = field(default_factory=dict)
    """What an application added to a .keras archive's metadata."""
    extras: list[Extras] = field(default_factory=list)
    """What an application stored beside the model, for each HDF5 file."""

    @property
    def archive_extras(self) -> list[str]:
        """The names of what only a .keras archive can hold."""
        return [*self.assets, *(f"{key} in {METADATA}" for key in self.metadata)]

    @property
    def release(self) -> tuple[int, ...]:
        """Of the Keras that wrote the file. TensorFlow 1.13 to 2.1 count as 2.4 does.

        A file that does not say gets x.15, whose masks are those of most releases of its series.
        """
        numbers = tuple(int(number) for number in re.findall(r"[0-9]{1,9}", self.version)[:3])
        if self.version.endswith("tf") and numbers >= (2, 2):
            return max(numbers, (2, 4))
        stated = len(numbers) > 1 and numbers[0] == self.major
        return numbers if stated else (self.major, 15)


def leaves(value: Any) -> list[Any]:
    """What is in nested lists and dicts, in the order in which Keras flattens them."""
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list):
        return [leaf for item in value for leaf in leaves(item)]
    return [value]


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: map_leaves(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_leaves(item, change) for item in value]
    return change(value)


def ports_in(value: Any) -> list[KerasPort]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, KerasPort)]


def map_ports(value: Any, change: Callable[[KerasPort], Any]) -> Any:
    return map_leaves(value, lambda leaf: change(leaf) if isinstance(leaf, KerasPort) else leaf)


def rewire(
    model: KerasLayer,
    change: Callable[[KerasPort], KerasPort],
    except_in: Container[KerasLayer] = (),
) -> None:
    """Replaces every tensor that a functional model mentions."""
    for layer in (layer for layer in model.layers if layer not in except_in):
        layer.calls = [
            Call(map_ports(call.args, change), map_ports(call.kwargs, change))
            for call in layer.calls
        ]
    model.inputs, model.outputs = map_ports(model.inputs, change), map_ports(model.outputs, change)


def stand_in(layer: KerasLayer, parts: list[tuple[str, dict[str, Any]]]) -> None:
    """Turns a layer into a Sequential of weightless layers, which leaves the graph as it is."""
    common = {key: layer.config[key] for key in ("dtype", "trainable") if key in layer.config}
    layer.layers = [
        KerasLayer(class_name, f"{layer.name}_{index}", common | config, path=layer.path)
        for index, (class_name, config) in enumerate(parts)
    ]
    layer.class_name, layer.config, layer.envelope = "Sequential", {}, {}
