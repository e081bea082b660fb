"""Makes modules with the fields that their constructors set, so that they run and train."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cudnn_convert.core.arrays import DType
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.torch7.file.objects import (
    Element,
    LuaInstance,
    Storage,
    Table,
    TensorView,
)

LONG = Element(np.dtype(np.int64))


def longs(*values: int) -> Storage:
    return Storage(LONG, Tensor.of(np.array(values, LONG.dtype)))


def dense_strides(size: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(size[axis + 1 :]) for axis in range(len(size)))


class Factory:
    """For one type of tensor. A `Tensor` that is given twice is stored once."""

    def __init__(self, dtype: DType, on_gpu: bool = False) -> None:
        self.element = Element(dtype, on_gpu)
        self._storages: dict[tuple[Tensor, bool], Storage] = {}

    def empty(self) -> TensorView:
        return TensorView(self.element)

    def view(self, tensor: Tensor, *, gradient: bool = False) -> TensorView:
        dtype = self.element.dtype
        if (tensor, gradient) not in self._storages:
            data = Tensor.full(tensor.shape, 0.0, dtype) if gradient else tensor.astype(dtype)
            self._storages[tensor, gradient] = Storage(self.element, data.reshape(data.size))
        storage = self._storages[tensor, gradient]
        return TensorView(self.element, tensor.shape, dense_strides(tensor.shape), 1, storage)

    def parameters(self, **tensors: Tensor | None) -> dict[str, Any]:
        """The fields of each parameter and of its gradient."""
        fields = {}
        for key, tensor in tensors.items():
            if tensor:
                fields[key] = self.view(tensor)
                fields[f"grad{key[0].upper()}{key[1:]}"] = self.view(tensor, gradient=True)
        return fields

    def module(self, name: str, /, *empty: str, **fields: Any) -> LuaInstance:
        """`empty` names the fields that start as empty tensors; None leaves a field out."""
        table = Table({key: self.empty() for key in ("output", "gradInput", *empty)})
        table["_type"] = self.element.class_name("Tensor")
        table.update({key: value for key, value in fields.items() if value is not None})
        return LuaInstance(name, [table])

    def container(self, name: str, /, *modules: LuaInstance, **fields: Any) -> LuaInstance:
        return self.module(name, modules=Table.of(modules), **fields)

    def sequential(self, *modules: LuaInstance) -> LuaInstance:
        return self.container("nn.Sequential", *modules)

    def chain(self, *modules: LuaInstance) -> LuaInstance:
        """A container only where there are several."""
        return modules[0] if len(modules) == 1 else self.sequential(*modules)

    def concat_table(self, *modules: LuaInstance) -> LuaInstance:
        return self.container("nn.ConcatTable", *modules, output=Table())

    def merge(self, name: str, *modules: LuaInstance) -> LuaInstance:
        """Runs every module on the input, and a table module on their outputs."""
        return self.sequential(self.concat_table(*modules), self.module(name, gradInput=Table()))

    def select(self, index: int) -> LuaInstance:
        return self.module("nn.SelectTable", index=index, gradInput=Table())

    def join(self, dimension: int, input_axes: int | None = None) -> LuaInstance:
        fields = {"dimension": dimension, "nInputDims": input_axes, "size": longs()}
        return self.module("nn.JoinTable", gradInput=Table(), **fields)

    def split_steps(self) -> LuaInstance:
        return self.module("nn.SplitTable", dimension=1)

    def join_steps(self) -> list[LuaInstance]:
        """From a table of steps to one tensor with time first."""
        step, tables = self.module("nn.Unsqueeze", pos=1), {"output": Table(), "gradInput": Table()}
        each_step = self.container("nn.MapTable", step, module=step, shared=True, **tables)
        return [each_step, self.join(1)]

    def narrow(self, dimension: int, start: int, length: int) -> LuaInstance:
        """`start` counts from 0."""
        return self.module("nn.Narrow", dimension=dimension, index=start + 1, length=length)

    def padding(self, dimension: int, amount: int, input_axes: int) -> list[LuaInstance]:
        """Zeros at both ends."""
        fields = {"dim": dimension, "nInputDim": input_axes, "index": 1, "value": 0}
        ends = (-amount, amount) if amount else ()
        return [self.module("nn.Padding", pad=pad, outputSize=longs(), **fields) for pad in ends]

    def bottle(self, module: LuaInstance, axes: int) -> LuaInstance:
        shapes = {
            key: self.view(Tensor.full((axes,), 0.0, self.element.dtype))
            for key in ("inShape", "outShape")
        }
        fields = {"nInputDim": axes, "nOutputDim": axes, "dimDelta": 0, **shapes}
        return self.container("nn.Bottle", module, module=module, **fields)

    def transposed(self, *modules: LuaInstance) -> LuaInstance:
        """With the first two axes swapped before and after."""
        first, last = (
            self.module("nn.Transpose", permutations=Table.of([Table.of([1, 2])])) for _ in range(2)
        )
        return self.sequential(first, *modules, last)

    def reversed(self, module: LuaInstance, time_axis: int = 1) -> LuaInstance:
        first, last = (self.module("nn.SeqReverseSequence", dim=time_axis) for _ in range(2))
        return self.sequential(first, module, last)

    def linear(self, weight: Tensor, bias: Tensor | None) -> LuaInstance:
        return self.module("nn.Linear", **self.parameters(weight=weight, bias=bias))

    def zeros(self) -> LuaInstance:
        """In the shape of its input. A product with 0 would turn an infinity into NaN."""
        return self.module("nn.HardTanh", min_val=0, max_val=0, inplace=False)

    def stepper(self, name: str, step: LuaInstance, **fields: Any) -> LuaInstance:
        """nn.Recursor or nn.Recurrence."""
        tables = {key: Table() for key in ("outputs", "gradOutputs", "gradInputs", "_gradOutputs")}
        clones = {"module": step, "recurrentModule": step, "sharedClones": Table.of([step])}
        return self.container(name, step, step=1, rho=9999, **tables, **clones, **fields)

    def sequencer(self, stepper: LuaInstance, remembers: bool) -> LuaInstance:
        tables = {key: Table() for key in ("tableoutput", "tablegradInput", "_output")}
        memory = "both" if remembers else "neither"
        return self.container("nn.Sequencer", stepper, module=stepper, _remember=memory, **tables)
