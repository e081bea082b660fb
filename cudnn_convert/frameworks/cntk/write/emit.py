"""Makes the variables and functions of a v2 graph that compute a stack."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from typing import Any

from cudnn_convert.core.arrays import DType
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.cntk.file.ops import (
    ACTIVATIONS,
    CONSTANT,
    LAYERS_LAYOUT,
    OP_CODES,
    PARAMETER,
    PLACEHOLDER,
    RECURRENT_OP_NAMES,
    STACK_OP,
    UNKNOWN_AXES,
)
from cudnn_convert.frameworks.cntk.file.schema import DTYPE_CODES, Axis, Dims, Int32, Record
from cudnn_convert.frameworks.cntk.read.graph import (
    BLOCK_BODY,
    BLOCK_KEYS,
    BLOCK_KIND,
    BLOCK_VALUES,
    output_of,
)
from cudnn_convert.frameworks.cntk.read.stacks import cell_name
from cudnn_convert.rnn.layout import apply_layout
from cudnn_convert.rnn.packed import pack
from cudnn_convert.rnn.stack import CellWeights, Stack

_FUNCTION_VERSION = 20
_FIRST_AXIS = Axis(0, "staticAxisIdx=0", True)
# The loader infers these. The default axes would break a model that has an axis of its own.
_UNKNOWN_AXES = (Axis(UNKNOWN_AXES, "UnknownAxes", False),)
_ACTIVATION_OPS = {name: op for op, name in ACTIVATIONS.items()}
_WRITTEN_ACTIVATIONS = {*_ACTIVATION_OPS, "linear", "softplus", "hard_sigmoid"}


def composite(uid: str, root: str) -> Record:
    return {"version": 3, "type": "CompositeFunction", "uid": uid, "root": root}


class Emitter:
    """Collects new records. Weights that stacks share are emitted once."""

    def __init__(self, taken: Container[str] = ()) -> None:
        self.variables: list[Record] = []
        self.functions: list[Record] = []
        self._taken, self._count = taken, 0
        self._shared: dict[object, Any] = {}

    def uid(self, kind: str) -> str:
        """With an underscore, so that it differs from every uid that CNTK makes later."""
        self._count += 1
        while f"{kind}_{self._count}" in self._taken:
            self._count += 1
        return f"{kind}_{self._count}"

    def variable(
        self,
        kind: int,
        dtype: DType,
        shape: Sequence[int],
        axes: Iterable[Axis] = _UNKNOWN_AXES,
        *,
        uid: str = "",
        name: str = "",
    ) -> str:
        uid = uid or self.uid(("Input", "", "Parameter", "Constant", "Placeholder")[kind])
        self.variables.append(
            {
                "version": 1,
                "type": "Variable",
                "uid": uid,
                "kind": kind,
                "data_type": DTYPE_CODES[dtype],
                "is_sparse": False,
                "needs_gradient": kind == PARAMETER,
                "shape": Dims(shape[::-1]),
                "dynamic_axis": list(axes),
                **({"name": name} if name else {}),
            }
        )
        return uid

    def weight(self, kind: int, tensor: Tensor, name: str = "") -> str:
        uid = self.variable(kind, tensor.dtype, tensor.shape, (), name=name)
        self.variables[-1]["value"] = tensor
        return uid

    def function(
        self, op: str, *inputs: str, uid: str = "", name: str = "", **attributes: object
    ) -> str:
        """Returns the uid of its first output."""
        uid = uid or self.uid(op)
        self.functions.append(
            {
                "version": _FUNCTION_VERSION,
                "type": "PrimitiveFunction",
                "uid": uid,
                "op": OP_CODES[op],
                "inputs": list(inputs),
                "attributes": attributes,
                **({"name": name} if name else {}),
            }
        )
        return output_of(uid)

    def optimized(self, stack: Stack, x: str, kind: int, *, uid: str = "", name: str = "") -> str:
        """An OptimizedRNNStack."""
        stack.require_standard(STACK_OP, projection=False)
        if stack.go_backwards:
            order = "backwards first" if stack.shape.bidirectional else "only backwards"
            raise Refused(f"{stack.name} runs {order}, which {STACK_OP} cannot express")
        shape, key = stack.shape, (stack.layers, stack.dtype, kind)
        if key not in self._shared:
            packed = pack(stack)
            matrix = packed.reshape(packed.size // shape.hidden_size, shape.hidden_size)
            self._shared[key] = self.weight(kind, matrix, f"{stack.name}_weights")
        return self.function(
            STACK_OP,
            x,
            self._shared[key],
            uid=uid,
            name=name,
            hiddenSize=shape.hidden_size,
            numLayers=shape.num_layers,
            bidirectional=shape.bidirectional,
            recurrentOp=RECURRENT_OP_NAMES[stack.cell],
        )

    def recurrences(self, stack: Stack, x: str, kind: int) -> str:
        """What `Recurrence` of `cntk.layers` makes, for each layer and direction."""
        used = {stack.activation, stack.variant.recurrent_activation}
        unknown = [f"the activation {name}" for name in sorted(used - _WRITTEN_ACTIVATIONS)]
        if unknown := [*unknown, *stack.variant.opaque]:
            raise Refused(f"{stack.name} has {' and '.join(unknown)}, which is not written to CNTK")
        for layer, cells in enumerate(stack.layers):
            halves = [self._recurrence(stack, layer, way, x, kind) for way in range(len(cells))]
            x = self.function("Splice", *halves, axis=_FIRST_AXIS) if halves[1:] else halves[0]
        return x

    def _recurrence(self, stack: Stack, layer: int, direction: int, x: str, kind: int) -> str:
        shape, dtype, block = stack.shape, stack.dtype, self.uid("Block")
        weights = stack.layers[layer][direction]
        if (key := (weights, dtype, kind, stack.variant.reset_before)) not in self._shared:
            tensors = _parameters(stack, weights).items()
            self._shared[key] = {name: self.weight(kind, tensor, name) for name, tensor in tensors}
        sizes = [shape.state_size, shape.hidden_size][: stack.state_count]
        zero = self.weight(CONSTANT, Tensor.full((1,), 0.0, dtype))
        delay = "FutureValue" if stack.runs_backwards(direction) else "PastValue"
        outer = []
        for index, size in enumerate(sizes):
            # A placeholder with the uid of a later output is how a file closes a loop.
            state = self.variable(PLACEHOLDER, dtype, [size], uid=output_of(block, index))
            outer.append(self.function(delay, state, zero, offset=1))
        outer.append(x)
        inner = [
            self.variable(PLACEHOLDER, dtype, [size])
            for size in (*sizes, shape.layer_input_size(layer))
        ]
        step = _CellBody(self, stack, self._shared[key])
        label = step.emit(*inner)
        body = composite(self.uid("CompositeFunction"), self.functions[-1]["uid"])
        name = cell_name(stack, layer, direction)
        output = self.function("Block", *step.used, *outer, uid=block, name=name)
        self.functions[-1].update(
            {BLOCK_KIND: label, BLOCK_BODY: body, BLOCK_KEYS: inner, BLOCK_VALUES: outer}
        )
        return output


def _parameters(stack: Stack, weights: CellWeights) -> dict[str, Tensor]:
    """By the names that `cntk.layers` gives them."""
    hidden, before = stack.shape.hidden_size, stack.variant.reset_before
    two_biases = stack.cell == "gru" and not before
    layout = replace(LAYERS_LAYOUT, biases="two") if two_biases else LAYERS_LAYOUT
    stored = apply_layout(layout, stack, weights)
    found = {"b": stored.bias, "W": stored.kernel, "H": stored.recurrent}
    found |= {"bH": stored.recurrent_bias, "P": stored.projection}
    if before and (both := stored.recurrent):
        found |= {"H": both.slice(0, 2 * hidden, 1), "H1": both.slice(2 * hidden, 3 * hidden, 1)}
    if peepholes := weights.peepholes:
        for row, gate in enumerate("ifo"):
            found[f"C{gate}"] = peepholes.slice(row, row + 1).reshape(hidden).astype(stack.dtype)
    return {name: tensor for name, tensor in found.items() if tensor}


class _CellBody:
    """The body of one cell's Block. Its root is the last function emitted."""

    def __init__(self, emitter: Emitter, stack: Stack, parameters: dict[str, str]) -> None:
        self.emitter, self.stack, self.parameters = emitter, stack, parameters
        self.op = emitter.function
        self.used = list(parameters.values())

    def emit(self, *arguments: str) -> str:
        """Takes the previous states and then x; returns the kind of the Block."""
        *states, x = arguments
        driven = self.op("Plus", self.parameters["b"], self._times("W", x))
        if self.stack.cell == "gru":
            return self._gru(driven, *states)
        total = self.op("Plus", driven, self._times("H", states[0]))
        if self.stack.cell == "lstm":
            return self._lstm(total, states[1])
        self._apply(self.stack.activation, total)
        return "RNNStep"

    def _lstm(self, total: str, previous: str) -> str:
        def gate(letter: str, state: str) -> str:
            value = self._slice(total, letter)
            if peephole := self.parameters.get(f"C{letter}"):
                value = self.op("Plus", value, self.op("ElementTimes", peephole, state))
            return self._gate(value)

        candidate = self._apply(self.stack.activation, self._slice(total, "g"))
        kept = self.op("ElementTimes", gate("f", previous), previous)
        c = self.op("Plus", kept, self.op("ElementTimes", gate("i", previous), candidate))
        if (clip := self.stack.variant.cell_clip) is not None:
            c = self.op("Clip", c, self._number(-clip), self._number(clip))
        h = self.op("ElementTimes", gate("o", c), self._apply(self.stack.activation, c))
        self.op("Combine", self._times("P", h) if "P" in self.parameters else h, c)
        return "LSTM"

    def _gru(self, driven: str, previous: str) -> str:
        before, recurrent = self.stack.variant.reset_before, self._times("H", previous)
        if not before:
            recurrent = self.op("Plus", self.parameters["bH"], recurrent)
        update, reset = (
            self._gate(self.op("Plus", self._slice(driven, gate), self._slice(recurrent, gate)))
            for gate in "zr"
        )
        if before:
            gated = self._times("H1", self.op("ElementTimes", previous, reset))
        else:
            gated = self.op("ElementTimes", reset, self._slice(recurrent, "n"))
        new = self._apply(self.stack.activation, self.op("Plus", self._slice(driven, "n"), gated))
        self.op("Plus", new, self.op("ElementTimes", update, self.op("Minus", previous, new)))
        return "GRU" if before else "GRUResetAfter"  # GRU means CNTK's own cell

    def _times(self, parameter: str, x: str) -> str:
        matrix = self.parameters[parameter]
        return self.op("Times", matrix, x, outputRank=1, inferInputRankToMap=Int32(-1))

    def _slice(self, value: str, gate: str) -> str:
        size = self.stack.shape.hidden_size
        start = LAYERS_LAYOUT.gates(self.stack.cell).index(gate) * size
        bounds: Record = {"beginIndex": Int32(start), "endIndex": Int32(start + size)}
        return self.op("Slice", value, axis=_FIRST_AXIS, sliceStrides=Int32(1), **bounds)

    def _number(self, value: float) -> str:
        self.used.append(self.emitter.weight(CONSTANT, Tensor.full((), value, self.stack.dtype)))
        return self.used[-1]

    def _gate(self, value: str) -> str:
        return self._apply(self.stack.variant.recurrent_activation, value)

    def _apply(self, activation: str, value: str) -> str:
        if activation == "softplus":
            return self.op("LogPlus", value, self._number(0))
        if activation == "hard_sigmoid":
            slope = self._number(self.stack.variant.hard_sigmoid_slope)
            line = self.op("Plus", self.op("ElementTimes", slope, value), self._number(0.5))
            return self.op("Clip", line, self._number(0), self._number(1))
        return value if activation == "linear" else self.op(_ACTIVATION_OPS[activation], value)
