"""A stack as one nn.LSTM, nn.GRU or nn.RNN, or as the same interface over cells of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.pytorch.write.constructors import stack_constructor
from cudnn_convert.frameworks.pytorch.write.module.cells import cell_constructor
from cudnn_convert.frameworks.pytorch.write.module.method_body import MethodBody
from cudnn_convert.frameworks.pytorch.write.module.source import ModuleSpec
from cudnn_convert.frameworks.pytorch.write.state_dict import stack_tensors
from cudnn_convert.frameworks.pytorch.write.syntax import Code, call, literal
from cudnn_convert.graph.layers import Recurrent
from cudnn_convert.graph.nodes import LayerCall, RecurrentInputs, Value
from cudnn_convert.rnn.layout import Layout, apply_layout
from cudnn_convert.rnn.stack import CellWeights, Stack

_CELL_PARTS = {
    "w": "from_input.weight",
    "bw": "from_input.bias",
    "r": "from_state.weight",
    "br": "from_state.bias",
    "projection": "projection.weight",
    "peepholes": "peepholes",
}


def write_recurrent(f: MethodBody, node: LayerCall, layer: Recurrent) -> None:
    stack, inputs = layer.stack, RecurrentInputs.of(node.inputs, layer.stack)
    is_torchs = _is_torchs_cell(layer) and not inputs.reset
    module = (_torch_module if is_torchs else _own_module)(f, layer, node.scope.trainable)
    rnn = f.owner.attribute(stack.name, stack.cell.partition("_")[0], module)
    f.file.stacks.setdefault(stack.name, (f.owner.path_of(rnn), is_torchs))
    state = _initial_state(f, inputs, stack, batch_axis=0 if layer.batch_first else 1)
    lengths = inputs.lengths and f.tensor(inputs.lengths)

    def run() -> Code:
        x, states = f.tensor(inputs.x), [state] if state else []
        if is_torchs and lengths:
            return f.file.helper("run_packed", rnn, x, lengths, *states)
        reset = inputs.reset and f.tensor(inputs.reset)
        return call(rnn.text, x, *states, lengths=lengths, reset=reset)

    code = f.fitted(run, len("some_layer_name, _ = "))
    y, *finals = node.outputs
    output = f.new_variable(stack.name, "y") if f.uses[y] else Code("_")
    count = stack.cell_count
    names = [
        _final_state(f, label, finals[index * count : (index + 1) * count])
        for index, label in enumerate("hc"[: stack.state_count])
    ]
    is_unused = all(name.text == "_" for name in names)
    kept = names[0] if is_unused or len(names) == 1 else tuple(names)
    f.add(f"{output}, {literal(kept)} = ", code, result=output)
    f.bind(y, output)


def _is_torchs_cell(layer: Recurrent) -> bool:
    shape = layer.stack.shape
    is_usual = not (layer.stack.departures() or layer.recurrent_dropout)
    return is_usual and shape.proj_size < shape.hidden_size


def _torch_module(f: MethodBody, layer: Recurrent, trainable: bool) -> ModuleSpec:
    stack = layer.stack
    key = "torch.nn", stack.layers
    if key not in f.graph.shared:
        f.graph.shared[key] = _weights(replace(stack, dtype=f.graph.dtype))
    weights, zeroed = f.graph.shared[key]
    dropout = layer.dropout if stack.shape.num_layers > 1 else 0.0
    constructor = stack_constructor(stack, layer.batch_first, dropout, bias=stack.has_bias)
    frozen = [name for name in weights if int(name.endswith("_reverse")) in layer.frozen_directions]
    return ModuleSpec(constructor, weights, frozen if trainable else ("",), zeroed)


def _weights(stack: Stack) -> tuple[dict[str, Tensor], list[str]]:
    """The state dict, and the prefixes of the biases that the source lacks."""
    cells = [weights for _, _, weights in stack.cells()]
    # A forget bias is a constant that the reader has put in the place of the second bias.
    if "forget_bias" in stack.origins and all(cell.bw for cell in cells) and stack.cell == "lstm":
        layers = tuple(tuple(_with_one_bias(stack, cell) for cell in row) for row in stack.layers)
        stack = replace(stack, layers=layers)
        cells = [weights for _, _, weights in stack.cells()]
    weights = stack_tensors(stack)
    if not stack.has_bias:
        return {name: tensor for name, tensor in weights.items() if "bias" not in name}, []
    present = {"bias_ih": any(cell.bw for cell in cells), "bias_hh": any(cell.br for cell in cells)}
    return weights, [prefix for prefix, found in present.items() if not found]


def _with_one_bias(stack: Stack, cell: CellWeights) -> CellWeights:
    total = apply_layout(Layout(biases="sum"), stack, cell).bias
    return CellWeights(cell.w, cell.r, total, None, cell.projection)


def _own_module(f: MethodBody, layer: Recurrent, trainable: bool) -> ModuleSpec:
    cells = [weights for _, _, weights in layer.stack.cells()]
    constructor = f.file.helper(
        "CustomRNN",
        [cell_constructor(f, layer, cell) for cell in cells],
        bidirectional=layer.stack.shape.bidirectional or None,
        batch_first=layer.batch_first or None,
        dropout=layer.dropout or None,
        recurrent_dropout=layer.recurrent_dropout or None,
    )
    weights = {
        f"cells.{index}.{_CELL_PARTS[part]}": tensor
        for index, cell in enumerate(cells)
        for part, tensor in cell.tensors().items()
    }
    frozen = [
        f"cells[{index}]"
        for index, (_, direction, _) in enumerate(layer.stack.cells())
        if direction in layer.frozen_directions
    ]
    return ModuleSpec(constructor, weights, frozen if trainable else ("",))


def _initial_state(
    f: MethodBody, inputs: RecurrentInputs, stack: Stack, batch_axis: int
) -> Code | None:
    """h, or (h, c), each as (cells, batch, size)."""
    if not any((*inputs.h, *inputs.c)):
        return None
    batch, batch_dim = f.size(inputs.x, batch_axis), inputs.x.dims[batch_axis]

    def row(state: Value | None, size: int) -> Code:
        if state is None:
            return f.variable(inputs.x).method("new_zeros", batch, size)
        if batch_dim is not None and state.dims == (batch_dim, size):
            return f.tensor(state)
        return f.variable(state).method("expand", batch, size)

    def stacked(states: Sequence[Value | None], size: int, label: str) -> Code:
        rows = [f.rows.get(state) if state else None for state in states]
        if rows[0] and rows == [(rows[0][0], index, len(rows)) for index in range(len(rows))]:
            return rows[0][0]
        return f.assign(call("torch.stack", [row(state, size) for state in states]), label)

    h = stacked(inputs.h, stack.shape.state_size, "h0")
    return literal((h, stacked(inputs.c, stack.shape.hidden_size, "c0"))) if inputs.c else h


def _final_state(f: MethodBody, label: str, states: Sequence[Value]) -> Code:
    if not any(f.uses[state] for state in states):
        return Code("_")
    whole = f.new_variable(label)
    for index, state in enumerate(states):
        f.bind(state, whole.at(index))
        f.rows[state] = whole, index, len(states)
    return whole
