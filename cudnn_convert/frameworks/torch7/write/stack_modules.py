"""Builds the module that computes a stack: from CPU modules, or as one cudnn.RNN."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from cudnn_convert.core.arrays import DType
from cudnn_convert.core.notes import Note
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.torch7.file.objects import LuaInstance, Table
from cudnn_convert.frameworks.torch7.read.containers import descendants
from cudnn_convert.frameworks.torch7.read.cpu_cells import FUSED
from cudnn_convert.frameworks.torch7.read.cudnn_cells import BASE_CLASS, CLASSES, DIRECTIONS, MODES
from cudnn_convert.frameworks.torch7.read.stack_site import Torch7Site, by_cell
from cudnn_convert.frameworks.torch7.write.factory import Factory
from cudnn_convert.rnn.layout import Layout, Stored, apply_layout, split_gates
from cudnn_convert.rnn.packed import pack
from cudnn_convert.rnn.stack import CellWeights, Layers, Stack, Variant

_SEQ_LSTM_SCRATCH = "cell gates buffer1 buffer2 buffer3 grad_a_buffer h0 c0 grad_c0 grad_h0 grad_x"
_CUDNN_SCRATCH = "reserve hiddenOutput cellOutput gradHiddenInput gradCellInput"

_MODE_NAMES = {cell: mode for mode, cell in MODES.items()}
_Gates = dict[str, list[Tensor]]
"""By gate: the input matrix and bias, then the recurrent ones."""


class StackModules:
    """Stacks that share weights get modules that share storages."""

    def __init__(self, on_gpu: bool) -> None:
        self.on_gpu = on_gpu
        self.notes: list[Note] = []
        self._factories: dict[DType, Factory] = {}
        self._fused: dict[tuple[CellWeights, DType], Stored] = {}
        self._gates: dict[tuple[CellWeights, DType], _Gates] = {}
        self._packed: dict[Layers, Tensor] = {}

    def factory(self, dtype: DType) -> Factory:
        return self._factories.setdefault(dtype, Factory(dtype, self.on_gpu))

    def build(self, stack: Stack, site: Torch7Site, train: bool = False) -> LuaInstance:
        """Takes and gives tensors, in the order of axes that `site` has."""
        module = self._cudnn(stack, site) if self.on_gpu else self._cpu(stack, site)
        for part in descendants(module):
            part.fields["train"] = train
        return module

    def _cudnn(self, stack: Stack, site: Torch7Site) -> LuaInstance:
        stack.require_standard("cudnn.RNN", projection=False)
        if site.mask:
            raise Refused(f"{stack.name} masks padded steps, which cudnn.RNN cannot express")
        make, shape = self.factory(stack.dtype), stack.shape
        module = make.module(
            CLASSES.get((shape.cell, shape.bidirectional), BASE_CLASS),
            *_CUDNN_SCRATCH.split(),
            **make.parameters(weight=self._packed.setdefault(stack.layers, pack(stack))),
            mode=_MODE_NAMES[shape.cell],
            bidirectional=DIRECTIONS[shape.bidirectional],
            numDirections=shape.directions,
            inputSize=shape.input_size,
            hiddenSize=shape.hidden_size,
            numLayers=shape.num_layers,
            batchFirst=site.batch_first,
            dropout=site.dropout,
            rememberStates=site.remembers,
            hiddenInput=site.initial_h and make.view(site.initial_h),
            cellInput=site.initial_c and make.view(site.initial_c),
            inputMode="CUDNN_LINEAR_INPUT",
            datatype="CUDNN_DATA_FLOAT",
            seqLength=1,
            miniBatch=1,
            seed=0x01234567,
            sync=True,
            inputPacked=False,
            persistent=False,
        )
        for key, state in (("hiddenOutput", site.last_h), ("cellOutput", site.last_c)):
            if state and site.remembers:
                module.fields[key] = make.view(state)
        return make.reversed(module, 2 if site.batch_first else 1) if stack.go_backwards else module

    def _cpu(self, stack: Stack, site: Torch7Site) -> LuaInstance:
        variant = replace(stack.variant, reset_before=False)
        if stack.cell == "rnn_tanh" and variant.activation == "sigmoid":
            variant = Variant(opaque=variant.opaque)
        replace(stack, variant=variant).require_standard("Torch7's recurrent modules")
        if stack.cell == "lstm" and any(cell.bw and cell.br for _, _, cell in stack.cells()):
            self.notes.append(
                Note("merged", stack.name, "nn.SeqLSTM has one bias: the sum of both")
            )
        make, modules = self.factory(stack.dtype), list[LuaInstance]()
        for index, layer in enumerate(stack.layers):
            if index and site.dropout:
                modules.append(make.module("nn.Dropout", "noise", p=site.dropout, v2=True))
            halves = []
            for direction, weights in enumerate(layer):
                cell = self._cell(stack, weights, site, index * len(layer) + direction)
                halves.append(make.reversed(cell) if stack.runs_backwards(direction) else cell)
            both = len(halves) == 2
            modules.append(
                make.sequential(make.concat_table(*halves), make.join(3)) if both else halves[0]
            )
        # The later rnn package ignores nn.SeqLSTM's own batchfirst, silently.
        return make.transposed(*modules) if site.batch_first else make.chain(*modules)

    def _cell(
        self, stack: Stack, weights: CellWeights, site: Torch7Site, index: int
    ) -> LuaInstance:
        make = self.factory(stack.dtype)
        h, c, last_h, last_c = (
            by_cell(state)[index] if state else None
            for state in (site.initial_h, site.initial_c, site.last_h, site.last_c)
        )
        if stack.cell != "lstm":
            start = h and make.view(h)
            recurrence = make.stepper(
                "nn.Recurrence",
                self._step(stack, weights),
                outputSize=Table.of([stack.shape.hidden_size]),
                nInputDim=1,
                typeTensor=make.empty(),
                userPrevOutput=start,
                startState=start,
            )
            if last_h and site.remembers:  # as after one step
                recurrence.fields.update(step=2, outputs=Table.of([make.view(last_h)]))
            return make.sequencer(recurrence, site.remembers)
        lstm = self._seq_lstm(stack, weights, site.remembers)
        if last_h and site.remembers:
            _set_last_state(make, lstm, last_h, last_c)
        if (given := h or c) is None:
            return lstm
        states = (state or Tensor.full(given.shape, 0.0, given.dtype) for state in (c, h))
        constants = [make.module("nn.Constant", value=make.view(state)) for state in states]
        return make.sequential(make.concat_table(*constants, make.module("nn.Identity")), lstm)

    def _seq_lstm(self, stack: Stack, weights: CellWeights, remembers: bool) -> LuaInstance:
        make, shape = self.factory(stack.dtype), stack.shape
        stored = self._fused.setdefault((weights, stack.dtype), apply_layout(FUSED, stack, weights))
        return make.module(
            "nn.SeqLSTMP" if shape.proj_size else "nn.SeqLSTM",
            *_SEQ_LSTM_SCRATCH.split(),
            **make.parameters(weight=stored.kernel, bias=stored.bias, weightO=stored.projection),
            inputsize=weights.w.shape[1],
            hiddensize=shape.hidden_size,
            outputsize=shape.state_size,
            batchfirst=False,
            maskzero=False,
            _remember="both" if remembers else "neither",
        )

    def _step(self, stack: Stack, weights: CellWeights) -> LuaInstance:
        """Maps {x, h} to the new h. No stock class has cuDNN's GRU, or both of its biases."""
        make = self.factory(stack.dtype)
        gates = self._gates.setdefault((weights, stack.dtype), _by_gate(stack, weights))

        def driven(gate: str) -> LuaInstance:
            return make.sequential(make.select(1), make.linear(*gates[gate][:2]))

        def fed_back(gate: str, state: LuaInstance | None = None) -> LuaInstance:
            return make.sequential(state or make.select(2), make.linear(*gates[gate][2:]))

        def unit(
            gate: str, function: LuaInstance, recurrent: LuaInstance | None = None
        ) -> LuaInstance:
            terms = make.concat_table(driven(gate), recurrent or fed_back(gate))
            return make.sequential(terms, make.module("nn.CAddTable", gradInput=Table()), function)

        if stack.cell == "rnn_relu":
            return unit("h", make.module("nn.ReLU", threshold=0, val=0, inplace=False))
        if stack.cell == "rnn_tanh":
            return unit("h", make.module("nn.Sigmoid" if stack.variant.activation else "nn.Tanh"))
        reset, update = (unit(gate, make.module("nn.Sigmoid")) for gate in "rz")
        if stack.variant.reset_before:
            recurrent = fed_back("n", make.merge("nn.CMulTable", reset, make.select(2)))
        else:
            recurrent = make.merge("nn.CMulTable", reset, fed_back("n"))
        # From {n, z, h} to n + z * (h - n).
        parts = make.concat_table(
            unit("n", make.module("nn.Tanh"), recurrent), update, make.select(2)
        )
        difference = make.merge("nn.CSubTable", make.select(3), make.select(1))
        change = make.merge("nn.CMulTable", make.select(2), difference)
        return make.sequential(parts, make.merge("nn.CAddTable", make.select(1), change))


def _set_last_state(make: Factory, lstm: LuaInstance, h: Tensor, c: Tensor | None) -> None:
    """Fills an nn.SeqLSTM as a call of one step would have, in either rnn package."""
    zeros = partial(Tensor.full, h.shape, 0.0, h.dtype)
    steps = {"output": h, "_output": h, "cell": c or zeros()}
    # Each field needs a storage of its own, which the next call overwrites.
    for key, state in steps.items():
        lstm.fields[key] = make.view(state.derive(lambda rows: rows[None], (1, *state.shape)))
    lstm.fields.update(h0=make.view(zeros()), c0=make.view(zeros()))


def _by_gate(stack: Stack, weights: CellWeights) -> _Gates:
    stored = apply_layout(Layout(), stack, weights)
    tensors = (stored.kernel, stored.bias, stored.recurrent, stored.recurrent_bias)
    parts = [split_gates(Layout(), stack.cell, tensor) for tensor in tensors if tensor]
    return {gate: [part[gate] for part in parts] for gate in parts[0]}


def usage(stack: Stack, site: Torch7Site, on_gpu: bool) -> str:
    """The Lua that makes an equivalent module."""
    shape = stack.shape
    if on_gpu:
        name = CLASSES.get((shape.cell, shape.bidirectional), BASE_CLASS)
        sizes = f"{shape.input_size}, {shape.hidden_size}, {shape.num_layers}"
        fields = (
            f" -- mode {_MODE_NAMES[shape.cell]}, {DIRECTIONS[1]}" if name == BASE_CLASS else ""
        )
        return f"{name}({sizes}{', true' if site.batch_first else ''}){fields}"
    if shape.cell == "lstm":
        projection = f", {shape.proj_size}" if shape.proj_size else ""
        name = "nn.SeqLSTMP" if projection else "nn.SeqLSTM"
        code = f"{name}({shape.input_size}, {shape.hidden_size}{projection})"
    else:
        code = f"nn.Sequencer(nn.Recurrence({shape.cell}_step, {shape.hidden_size}, 1))"
    if stack.cell_count == 1:
        return code
    return f"{code} -- the first of {stack.cell_count}, one for each layer and direction"
