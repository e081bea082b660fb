"""What the layers after a placeholder need to know about it: its outputs' ranks, and their mask.

The model is built with each possible answer. Where the answer changes the code and the layers
allow several, it is an open fact.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from cudnn_convert.checkpoint.builder import Builder
from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.checkpoint.ranks import Ranks, search_ranks
from cudnn_convert.frameworks.keras.model.calls import ModelContext, PlaceholderChoices
from cudnn_convert.frameworks.keras.model.releases import computation
from cudnn_convert.graph import layers
from cudnn_convert.graph.nodes import LayerCall, Node, Primitive, Value, live_nodes

Build = Callable[[PlaceholderChoices], ModelContext]

_RANKS = (2, 3, 4, 5)
_MOST_JOINT_TRIALS = 64
_POINTWISE = {"Identity", "Relu", "LeakyRelu", "Elu", "ThresholdedRelu", "HardSigmoid", "Clip"}
_RANK_FOUND_IN = (
    "the layer's output shape in model.summary(): its number of axes with the batch, and one less "
    "inside TimeDistributed. The layers after it compute something else for each"
)
_MASK_FOUND_IN = (
    "compute_mask or supports_masking in the layer's code: true if its output carries the mask. "
    "The result of a later layer depends on that"
)


def choose_shapes(names: Sequence[str], facts: Facts, build: Build) -> PlaceholderChoices:
    """For the outputs of these names, whose shapes the file does not record."""
    given = {name: rank for name in names if (rank := facts.about(name).given("output_rank"))}
    names = [name for name in names if name not in given]
    contexts: dict[Ranks, ModelContext] = {}

    def attempt(ranks: Ranks) -> Builder:
        if ranks not in contexts:
            contexts[ranks] = build(
                PlaceholderChoices(given | dict(zip(names, ranks, strict=True)))
            )
        return contexts[ranks].builder

    best = next(iter(search_ranks(len(names), attempt, _RANKS)))
    if attempt(best).failures:
        return contexts[best].choices
    # Outputs that are merged with each other can only change together.
    groups = (g for n in range(2, len(names)) for g in itertools.combinations(range(len(names)), n))
    for group in itertools.islice(groups, _MOST_JOINT_TRIALS):
        attempt(tuple(rank + (index in group) for index, rank in enumerate(best)))
    fitting = {ranks: each for ranks, each in contexts.items() if not each.builder.failures}
    chosen, any_rank = dict(contexts[best].choices.ranks), set()
    for index, name in enumerate(names):
        possible = list(dict.fromkeys([best[index], *sorted(ranks[index] for ranks in fitting)]))
        if len(possible) == 1:
            continue
        if 3 in possible and all(_takes_any_rank(each, name) for each in fitting.values()):
            chosen[name] = 3
            any_rank.add(name)
        else:
            ask = facts.about(name).ask
            chosen[name] = ask("output_rank", possible, _RANK_FOUND_IN, has_default=False)
    context = build(PlaceholderChoices(chosen))
    widths = {
        name: _width(context.builder.nodes, context.placeholder_outputs.get(name, []))
        for name in chosen
    }
    return PlaceholderChoices(chosen, any_rank, widths)


def choose_masks(
    choices: PlaceholderChoices, names: Iterable[str], facts: Facts, build: Build
) -> PlaceholderChoices:
    """Which of the placeholders of these names put a mask on their output."""
    answers = {name: facts.about(name).given("keeps_mask") for name in names}
    stated = {name for name, answer in answers.items() if answer}
    unanswered = {name for name, answer in answers.items() if answer is None}

    def keeping(further: set[str]) -> ModelContext:
        return build(replace(choices, keeping_masks=stated | further))

    def result(further: set[str]) -> list[object]:
        return computation(keeping(further).builder)

    reached = unanswered & keeping(unanswered).masked_placeholders
    if reached and (with_none := result(set())) != (with_all := result(reached)):
        deciding = [
            name
            for name in sorted(reached)
            if result({name}) != with_none or result(reached - {name}) != with_all
        ]
        for name in deciding or sorted(reached):
            facts.about(name).ask("keeps_mask", (False, True), _MASK_FOUND_IN, has_default=False)
    return replace(choices, keeping_masks=stated)


def _takes_any_rank(context: ModelContext, name: str) -> bool:
    """Whether all that is computed from the output looks at its last axis only."""
    builder, derived = context.builder, set(context.placeholder_outputs.get(name, []))
    for node in live_nodes(builder.nodes, builder.outputs):
        layer = node.layer if isinstance(node, LayerCall) else None
        if derived.isdisjoint(node.used_values()) or isinstance(layer, layers.Placeholder):
            continue
        if not (_keeps_shape(node) or isinstance(layer, layers.Linear)):
            return False
        derived.update(node.outputs)
    return True


def _keeps_shape(node: Node) -> bool:
    """And names no axis but the last."""
    match node:
        case Primitive():
            return node.kind in _POINTWISE
        case LayerCall(layer=layers.Dropout(shared_axes=axes)):
            return not axes
        case LayerCall(layer=layers.LayerNorm(axes=axes)):
            return list(axes) == [-1]
    return isinstance(node, LayerCall) and isinstance(node.layer, layers.Activation)


def _width(nodes: Sequence[Node], outputs: Sequence[Value]) -> int | None:
    """The size of the last axis, if a layer that follows requires one and no other another."""
    widths = set()
    for output in outputs:
        alike, required = {output}, None
        for node in (node for node in nodes if node.inputs and node.inputs[0] in alike):
            layer = node.layer if isinstance(node, LayerCall) else None
            if isinstance(layer, layers.Linear):
                required = layer.weight.shape[1]
            elif isinstance(layer, layers.Recurrent):
                required = layer.stack.shape.input_size
            elif _keeps_shape(node) or isinstance(layer, layers.Dropout | layers.BatchNorm):
                alike.add(node.outputs[0])
        widths.add(required)
    return widths.pop() if len(widths) == 1 else None
