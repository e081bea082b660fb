"""Reads the recurrent modules of the two rnn packages and of torch-rnn, one cell each."""

from __future__ import annotations

from dataclasses import replace

from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.torch7.file.objects import LuaInstance, Table, TensorView
from cudnn_convert.frameworks.torch7.read.cell_equations import recognise_step
from cudnn_convert.frameworks.torch7.read.classes import MASKING
from cudnn_convert.frameworks.torch7.read.containers import WrongInput
from cudnn_convert.frameworks.torch7.read.stack_site import Torch7Site
from cudnn_convert.rnn.layout import Layout, Stored, undo_layout
from cudnn_convert.rnn.stack import Cell, Stack, Variant

FUSED = Layout(lstm_gates="ifog", matrices="columns", fused=True, biases="sum")

_FUSED_CELLS: dict[str, Cell] = {
    "nn.SeqLSTM": "lstm",
    "nn.SeqLSTMP": "lstm",
    "nn.RecLSTM": "lstm",
    "nn.LSTM": "lstm",
    "nn.SeqGRU": "gru",
    "nn.RecGRU": "gru",
    "nn.VanillaRNN": "rnn_tanh",
}
_ASSEMBLED_CELLS = ("nn.LSTM", "nn.FastLSTM", "nn.GRU", "nn.Recurrence", "nn.LinearRNN")


def is_cpu_cell(module: LuaInstance) -> bool:
    return module.name in _FUSED_CELLS or module.name in _ASSEMBLED_CELLS


def remembers(module: LuaInstance) -> bool:
    return module.flag("remember_states") or module.get("_remember") in ("both", "eval")


def read_cpu_cell(module: LuaInstance, name: str) -> Stack:
    """Raises `WrongInput` for a step that computes something else."""
    # torch-rnn and the rnn package both define nn.LSTM.
    from_torch_rnn = module.name in ("nn.LSTM", "nn.VanillaRNN") and "input_dim" in module.fields
    if module.name in _ASSEMBLED_CELLS and not from_torch_rnn:
        return _assembled(module, name)
    stepwise = module.name.startswith("nn.Rec")
    holder, cell = module.child() if stepwise else module, _FUSED_CELLS[module.name]
    weight, bias = holder.tensor("weight", 2), holder.tensor("bias", 1)
    stored = Stored(weight, None, bias, None, holder.optional("weightO"))
    stack = Stack.build(name, cell, [[undo_layout(FUSED, cell, stored)]])
    # The later rnn package, which has the field v2, ignores batchfirst.
    batch_first = from_torch_rnn or (module.flag("batchfirst") and "v2" not in module.fields)
    site = _site(module, holder if holder.flag("maskzero") else None)
    site = replace(site, batch_first=batch_first, stepwise=stepwise)
    if site.remembers and not stepwise and module.view("h0"):  # forget() empties h0
        output = module.optional("_output") or module.optional("output")
        time_axis = 1 if from_torch_rnn else 0
        h, c = (_last_step(steps, time_axis) for steps in (output, module.optional("cell")))
        site = replace(site, last_h=h, last_c=c if cell == "lstm" else None)
    return replace(stack, variant=Variant(reset_before=cell == "gru"), sites=site)


def step_of(module: LuaInstance) -> LuaInstance:
    """The module that maps a cell's input and states to its new states."""
    step = module.get("recurrentModule")
    return step if isinstance(step, LuaInstance) else module.child()


def _assembled(module: LuaInstance, name: str) -> Stack:
    step = step_of(module)
    masking = step if step.name in MASKING else None
    if len(shape := state_shape(module)) != 1:
        raise WrongInput("its state is not one vector")
    cell, variant, weights = recognise_step(
        step.child() if masking else step, shape[0], module.name.endswith("LSTM")
    )
    stack = Stack.build(name, cell, [[weights]])
    return replace(stack, variant=variant, sites=replace(_site(module, masking), stepwise=True))


def state_shape(module: LuaInstance) -> list[int]:
    """Of one sample's state, or empty if the state is not one tensor."""
    sizes = module.sizes("outputSize") or module.entries("outputSize") or [module.get("outputSize")]
    is_shape = all(isinstance(size, int | float) and 1 <= size < 2**31 for size in sizes)
    return list(map(int, sizes)) if is_shape else []


def start_state(module: LuaInstance) -> tuple[Tensor | None, Tensor | None]:
    """The h and c that its user has set, in the way of either rnn package."""
    start = module.entries("startState") or [module.get("startState")]
    h, c, *_ = (view.tensor() if isinstance(view, TensorView) else None for view in (*start, None))
    return module.optional("userPrevOutput") or h, module.optional("userPrevCell") or c


def _site(module: LuaInstance, masking: LuaInstance | None) -> Torch7Site:
    h, c = start_state(module)
    return Torch7Site(
        module,
        mask=None if masking is None else "given" if masking.flag("v2") else "zeros",
        remembers=remembers(module),
        initial_h=one_cell_state(h),
        initial_c=one_cell_state(c),
        last_h=_latest(module, "outputs"),
        last_c=_latest(module, "cells"),
    )


def _latest(module: LuaInstance, key: str) -> Tensor | None:
    """A cell that takes one step a call keeps its states in a table, by step."""
    states, step = module.get(key), module.get("step")
    has_run = isinstance(states, Table) and isinstance(step, int | float) and step > 1
    state = states.get(step - 1) if has_run else None
    return one_cell_state(state.tensor()) if isinstance(state, TensorView) and state.count else None


def _last_step(steps: Tensor | None, time_axis: int) -> Tensor | None:
    if steps is None or steps.ndim != 3:
        return None
    count = steps.shape[time_axis]
    return one_cell_state(steps.slice(count - 1, count, time_axis))


def one_cell_state(state: Tensor | None) -> Tensor | None:
    return state and state.reshape(1, state.size // state.shape[-1], state.shape[-1])
