"""The faults that ports have, each as a change that plants it and, if one exists, its undoing."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from cudnn_convert.arrays import FLOAT64, Array, dtype_named, epsilon
from cudnn_convert.rnn.stack import GATES, Cell
from cudnn_convert.verification.network import Row, Unit

Change: TypeAlias = Callable[[Unit], Unit | None]
"""Gives None for a unit that it does not apply to."""

_MATRICES = {"w": "input matrix", "r": "recurrent matrix", "projection": "projection"}
_GATE_NAMES = {
    "ifgo": ("input", "forget", "candidate", "output"),
    "rzn": ("reset", "update", "candidate"),
}
_USUAL_ORDERS = {"ifgo": ("igfo", "ifog", "iofg", "igof"), "rzn": ("zrn",)}
"""TensorFlow's and CNTK's, Torch7's and SINGA's, ONNX's and its inverse; Keras's and ONNX's GRU."""
_NARROW = ("bfloat16", "float16", "float32")
_SLOPES = {0.2: "0.2 (Keras 2)", 1 / 6: "1/6 (Keras 3)"}


@dataclass(frozen=True)
class Fault:
    kind: str
    text: str
    """With {bad} for the side that has the fault and {good} for the other."""
    plant: Change | None
    undo: Change | None = None
    mutual: bool = False
    """Whether its undoing is a fault of the list too, so that either side could be blamed."""
    hides: str = ""
    """A kind of fault that often comes with this one, and keeps its undoing from helping."""
    rare: bool = False
    """Tried only after the common faults have been tried everywhere."""


@dataclass(frozen=True)
class RowFault:
    """A fault in how the two directions of a layer are put together."""

    kind: str
    text: str
    change: Callable[[Row], Row]
    mutual: bool = True
    """Whether the change undoes itself; otherwise it only plants."""


ROW_FAULTS = (
    RowFault(
        "directions_swapped",
        "the directions are swapped: each has the other's weights in {bad}",
        lambda row: tuple(replace(a, arrays=b.arrays) for a, b in zip(row, row[::-1], strict=True)),
    ),
    RowFault(
        "directions_swapped",
        "the directions are swapped: {bad} joins their outputs in the other order",
        lambda row: row[::-1],
    ),
    RowFault(
        "directions_swapped",
        "the directions are swapped: each half runs the other way in {bad}",
        lambda row: tuple(replace(unit, backwards=not unit.backwards) for unit in row),
    ),
)


@functools.cache
def faults_of(cell: Cell) -> tuple[Fault, ...]:
    """The commonest first."""
    gates = GATES[cell]
    return (
        *_equations(gates),
        *_biases(gates),
        *(_forget_bias(value) for value in (1, -1, 2, -2) if cell == "lstm"),
        *_gate_orders(gates),
        *_reshapes(gates),
        *_directions(),
        *_roundings(),
    )


def faults_between(unit: Unit, other: Unit) -> Iterator[Fault]:
    """Faults whose size is read off the unit on the other side."""
    if {p: a.shape for p, a in unit.arrays.items()} != {
        p: a.shape for p, a in other.arrays.items()
    }:
        return
    if unit.cell == "lstm":
        excess = np.split(_total_bias(other) - _total_bias(unit), 4)[1]
        if np.isfinite(excess).all() and abs(value := float(np.median(excess))) > 1e-3:
            yield _forget_bias(value, guessed=True)
    for dtype in _NARROW:
        text = f"precision loss: the weights of {{bad}} were rounded to {dtype}"
        yield Fault("precision", text, functools.partial(_as_rounded, other, dtype))


def _equations(gates: str) -> Iterator[Fault]:
    def switch(kind: str, text: str, bad: dict[str, Any], good: dict[str, Any]) -> Fault:
        def between(old: dict[str, Any], new: dict[str, Any]) -> Change:
            def change(unit: Unit) -> Unit | None:
                has = all(_same(getattr(unit.variant, key), old[key]) for key in old)
                return replace(unit, variant=replace(unit.variant, **new)) if has else None

            return change

        return Fault(kind, text, between(good, bad), between(bad, good))

    relu, tanh = {"activation": "relu"}, {"activation": "tanh"}
    yield switch("activation", "{bad} uses ReLU where {good} uses tanh", relu, tanh)
    if len(gates) == 1:
        return
    hard = [{"recurrent_activation": "hard_sigmoid", "hard_sigmoid_slope": s} for s in _SLOPES]
    for variant, slope in zip(hard, _SLOPES.values(), strict=True):
        text = f"{{bad}} has hard_sigmoid gates of slope {slope} where {{good}} has sigmoid"
        yield switch("hard_sigmoid", text, variant, {"recurrent_activation": "sigmoid"})
    text = "the hard_sigmoid gates have the slope 1/6 (Keras 3) in {bad} and 0.2 in {good}"
    yield switch("hard_sigmoid", text, hard[1], hard[0])
    if gates == "rzn":
        text = (
            "{bad} is a reset-before GRU (reset_after=False), while {good} applies the reset gate "
            "after the recurrent matrix, as cuDNN does; no weights make one compute the other"
        )
        yield switch("reset_before", text, {"reset_before": True}, {"reset_before": False})
        negate = _on(("w", "r", "bw", "br"), lambda a: (a.T * _by_gate(a, (1, -1, 1))).T)
        text = "the update gate of {bad} is inverted: z stands for 1 - z"
        yield Fault("update_gate", text, negate, negate, mutual=True)


def _biases(gates: str) -> Iterator[Fault]:
    _Pair: TypeAlias = Callable[[Array, Array], tuple[Array, Array] | None]

    def fault(kind: str, text: str, plant: _Pair, undo: _Pair | None = None) -> Fault:
        def lifted(function: _Pair) -> Change:
            def change(unit: Unit) -> Unit | None:
                old = unit.arrays["bw"], unit.arrays["br"]
                new = function(*old)
                if new is None or all(map(np.array_equal, old, new)):
                    return None
                return unit.changed(bw=new[0], br=new[1])

            return change

        return Fault(kind, text, lifted(plant), lifted(undo) if undo else None)

    def dropped(which: str, first: Any, second: Any) -> Fault:
        # Of two equal biases, it is likelier that one is a copy too many.
        return fault(
            "bias_dropped",
            f"a bias is dropped: {{bad}} lacks {which}",
            lambda w, r: None if first != second and (w == r).all() else (w * first, r * second),
        )

    yield dropped("its biases", 0, 0)
    yield dropped("the recurrent bias (bias_hh)", 1, 0)
    yield dropped("the input bias (bias_ih)", 0, 1)
    doubled, summed = "the bias is doubled: ", "the biases are wrongly summed: "
    yield fault(
        "bias_doubled",
        doubled + "{bad} has twice that of {good} (or two biases were averaged in {good})",
        lambda w, r: (2 * w, 2 * r),
        lambda w, r: (w / 2, r / 2),
    )
    yield fault(
        "bias_doubled",
        doubled + "{bad} has the whole bias in both of its places",
        lambda w, r: (w + r, w + r),
        lambda w, r: (w, 0 * r) if (w == r).all() else None,
    )

    def holds(total: Array, part: Array) -> bool:
        """Outside a GRU, taking the part from the total equals dropping it: go by their looks."""
        return gates == "rzn" or bool(total @ part > 0.45 * (part @ part))

    for which, plant, undo in (
        ("recurrent", lambda w, r: (w + r, r), lambda w, r: (w - r, r) if holds(w, r) else None),
        ("input", lambda w, r: (w, w + r), lambda w, r: (w, r - w) if holds(r, w) else None),
    ):
        text = doubled + f"{{bad}} has the {which} bias both in the sum and on its own"
        yield fault("bias_doubled", text, plant, undo)
    if gates == "rzn":
        text = "a bias is dropped: {bad} lacks the candidate's recurrent bias"
        yield fault("bias_dropped", text, lambda w, r: (w, r * _by_gate(r, (1, 1, 0))))
        text = summed + "{bad} merges the GRU candidate's two, which the reset gate keeps apart"
        yield fault("bias_summed", text, lambda w, r: (w + r, 0 * r))
        yield fault("bias_summed", text, lambda w, r: (0 * w, w + r))
        yield fault("bias_summed", text, lambda w, r: ((w + r) / 2, (w + r) / 2))
        text = summed + "the input and recurrent biases have changed places in {bad}"
        yield replace(fault("bias_summed", text, *[lambda w, r: (r, w)] * 2), mutual=True)
    text = summed + "{bad} subtracts one from the other"
    yield replace(fault("bias_summed", text, *[lambda w, r: (w, -r)] * 2), mutual=True)
    for how, axes in (("neighbouring values", (-1, 2, 1)), ("whole gates", (len(gates), 2, -1))):
        yield fault(
            "bias_summed",
            summed + f"{{bad}} pairs {how} of the joined vector, not its two halves",
            functools.partial(_interleaved, axes),
        )


def _forget_bias(value: float, guessed: bool = False) -> Fault:
    def shift(amount: float) -> Change:
        return _on(("bw",), lambda bias: bias + _by_gate(bias, (0, amount, 0, 0)))

    text = (
        f"a forget bias of {value:.3g} is added in {{bad}} that {{good}} does not have"
        if value > 0
        else f"a forget bias of {-value:.3g} is missing from {{bad}}"
    )
    return Fault("forget_bias", text, shift(value), None if guessed else shift(-value), mutual=True)


def _gate_orders(gates: str) -> Iterator[Fault]:
    if len(gates) == 1:
        return
    usual = _USUAL_ORDERS[gates]
    every = dict.fromkeys([*usual, *map("".join, itertools.permutations(gates))])
    names = dict(zip(gates, _GATE_NAMES[gates], strict=True))
    for orders, parts, scope in (
        (every, ("w", "r", "bw", "br"), ""),
        (usual, ("w", "r"), " in its matrices"),
        (usual, ("bw", "br"), " in its biases"),
        (usual, ("w",), " in its input matrix"),
        (usual, ("r",), " in its recurrent matrix"),
    ):
        for order in filter(gates.__ne__, orders):
            text = (
                f"the gates are in another order: {{bad}} has {', '.join(order)} "
                f"({', '.join(names[gate] for gate in order)}){scope} where {', '.join(gates)} "
                "is due"
            )
            plant = _on(parts, functools.partial(_reorder, gates, order))
            undo = _on(parts, functools.partial(_reorder, order, gates))
            hides = "reshaped" * (order in usual and not scope)
            yield Fault("gate_order", text, plant, undo, mutual=True, hides=hides, rare=not hides)
    if gates == "ifgo":
        # TensorFlow's forget gate is the third.
        text = "a forget bias of 1 is added to the candidate in {bad}, not to the forget gate"
        plant, undo = (
            _on(("bw",), functools.partial(lambda s, b: b + _by_gate(b, (0, -s, s, 0)), sign))
            for sign in (1, -1)
        )
        yield Fault("forget_bias", text, plant, undo)


def _reshapes(gates: str) -> Iterator[Fault]:
    """A whole matrix may be reshaped while its gates are still in another framework's order."""
    ways = [(gates, 1), *((order, 1) for order in _USUAL_ORDERS.get(gates, ()))]
    ways += [(gates, len(gates))] * (len(gates) > 1)
    groups = (("w", "r"), ("w",), ("r",), ("projection",), ("w", "r", "projection"))
    for (order, blocks), parts, outward in itertools.product(ways, groups, (True, False)):
        if "projection" in parts and (order, blocks) != ("ifgo", 1):
            continue
        which = " and ".join(_MATRICES[part] for part in parts)
        text = f"a matrix is reshaped instead of transposed: the {which} of {{bad}}"
        plant, undo = (
            _on(parts, functools.partial(_reshaped, gates, order, blocks, way))
            for way in (outward, not outward)
        )
        text += ", gate by gate" * (blocks > 1)
        hides = "gate_order" * (order == gates and parts in groups[:2])
        yield Fault("reshaped", text, plant, undo, mutual=True, hides=hides, rare=order != gates)


def _directions() -> Iterator[Fault]:
    def halves(unit: Unit) -> Unit | None:
        w = unit.arrays["w"]
        return unit.changed(w=np.roll(w, w.shape[1] // 2, 1)) if unit.joined_input else None

    def turned(backwards: bool) -> Change:
        return lambda u: replace(u, backwards=backwards) if u.backwards != backwards else None

    def flip(unit: Unit) -> Unit:
        return replace(unit, flipped=not unit.flipped)

    text = (
        "the directions are swapped: {bad} takes the halves of the layer below in the other order"
    )
    yield Fault("directions_swapped", text, halves, halves, mutual=True)
    text = "{bad} runs forwards where {good} runs backwards (go_backwards)"
    yield Fault("direction_reversed", text, turned(False), turned(True))
    text = "the output of {bad} is reversed in time, as Keras leaves that of a go_backwards layer"
    yield Fault("output_reversed", text, flip)
    text = "a direction is missing: {bad} puts out zeros for it"
    yield Fault("direction_missing", text, _on(("w", "r", "bw", "br"), np.zeros_like))


def _roundings() -> Iterator[Fault]:
    def int8(array: Array) -> Array:
        step = float(np.abs(array).max()) / 127 or 1.0
        rounded: Array = np.round(array.astype(FLOAT64) / step) * step
        return rounded

    ways: dict[str, Callable[[Array], Array]] = {
        **{dtype: functools.partial(_rounded, dtype) for dtype in _NARROW},
        "8-bit integers": int8,
        **{f"{n} decimals": functools.partial(_decimals, n) for n in (2, 3, 4)},
    }
    for (name, way), parts in itertools.product(ways.items(), (("w", "r", "bw", "br"), ("w", "r"))):
        text = f"precision loss: the weights of {{bad}} were rounded to {name}"
        yield Fault("precision", text, _on(parts, way, "projection"), rare=True)


def _on(parts: tuple[str, ...], function: Callable[[Array], Array], *optional: str) -> Change:
    def change(unit: Unit) -> Unit | None:
        if not unit.arrays.keys() >= set(parts):
            return None
        present = [part for part in (*parts, *optional) if part in unit.arrays]
        return unit.changed(**{part: function(unit.arrays[part]) for part in present})

    return change


def _by_gate(array: Array, values: tuple[float, ...]) -> Array:
    return np.repeat(values, len(array) // len(values))


def _same(first: object, second: object) -> bool:
    return abs(first - second) < 1e-6 if type(first) is type(second) is float else first == second


def _reorder(old: str, new: str, array: Array) -> Array:
    if old == new:
        return array
    blocks = array.reshape(len(old), -1, *array.shape[1:])
    return blocks[[old.index(gate) for gate in new]].reshape(array.shape)


def _reshaped(gates: str, order: str, count: int, outward: bool, matrix: Array) -> Array:
    blocks = _reorder(gates, order, matrix).reshape(count, -1, matrix.shape[1])
    if not outward:
        blocks = blocks.reshape(count, matrix.shape[1], -1)
    return _reorder(order, gates, blocks.transpose(0, 2, 1).reshape(matrix.shape))


def _interleaved(axes: tuple[int, ...], first: Array, second: Array) -> tuple[Array, Array]:
    pairs = np.concatenate([first, second]).reshape(axes)
    return pairs[:, 0].ravel(), pairs[:, 1].ravel()


def _total_bias(unit: Unit) -> Array:
    total: Array = unit.arrays["bw"] + unit.arrays["br"]
    return total


def _rounded(dtype: str, array: Array) -> Array:
    return array.astype(dtype_named(dtype)).astype(FLOAT64)


def _decimals(count: int, array: Array) -> Array:
    return array.astype(FLOAT64).round(count)


def _as_rounded(other: Unit, dtype: str, unit: Unit) -> Unit | None:
    """The other's weights, if they are these in a narrower type, however its biases were split."""

    def near(exact: Array, coarse: Array, size: Array) -> bool:
        return bool((np.abs(exact - coarse) <= epsilon(dtype_named(dtype)) * (size + 1e-3)).all())

    matrices = [part for part in unit.arrays if part not in ("bw", "br")]
    coarse, exact = (
        all(np.array_equal(_rounded(dtype, side.arrays[p]), side.arrays[p]) for p in matrices)
        for side in (other, unit)
    )
    if exact or not coarse:
        return None
    pairs = ((unit.arrays[p].astype(FLOAT64), other.arrays[p].astype(FLOAT64)) for p in matrices)
    size = np.abs([side.arrays[part] for side in (unit, other) for part in ("bw", "br")]).sum(0)
    apart = _by_gate(size, (0, 0, 1)) * (unit.cell == "gru" and not unit.variant.reset_before)
    same = (
        all(near(mine, theirs, np.abs(mine)) for mine, theirs in pairs)
        and near(_total_bias(unit), _total_bias(other), size)
        and (
            unit.cell != "gru" or near(unit.arrays["br"] * apart, other.arrays["br"] * apart, size)
        )
    )
    return replace(unit, arrays=other.arrays) if same else None
