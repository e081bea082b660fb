"""Builds a FunctionDef by hand.

Tracing one would add attributes that older TensorFlow rejects, and names that vary between runs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cudnn_convert.frameworks.tensorflow.file.library import (
    DTYPES,
    INT32,
    FunctionDef,
    op_definition,
    tf,
)

Dimensions = Sequence[int]
"""-1 is a size that is not known before the graph runs."""


class Wire(NamedTuple):
    reference: str
    dtype: int


class FunctionBuilder:
    def __init__(self, name: str, scope: str = "") -> None:
        """`scope` starts every name inside: those of nested loops must differ."""
        self.scope, self.proto = scope, FunctionDef()
        self.proto.signature.name = name

    def argument(self, name: str, dtype: int, shape: Dimensions | None = None) -> Wire:
        name = self.scope + name
        self.proto.signature.input_arg.add(name=name, type=dtype)
        if shape is not None:
            add_shape(self.proto.attr["_input_shapes"], shape)
        return Wire(name, dtype)

    def result(self, name: str, wire: Wire) -> None:
        self.proto.signature.output_arg.add(name=name, type=wire.dtype)
        self.proto.ret[name] = self.op("Identity", wire).reference

    def constant(self, value: Any, dtype: int = INT32) -> Wire:
        node = self.node("Const")
        node.attr["dtype"].type = dtype
        node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(np.array(value, DTYPES[dtype])))
        return Wire(f"{node.name}:output:0", dtype)

    def node(self, kind: str, inputs: Sequence[Wire] = ()) -> Any:
        name = f"{self.scope}{kind}_{len(self.proto.node_def)}"
        return self.proto.node_def.add(name=name, op=kind, input=[w.reference for w in inputs])

    def op(self, kind: str, *inputs: Any, **attributes: int) -> Wire:
        return self.outputs(kind, 1, *inputs, **attributes)[0]

    def outputs(self, kind: str, count: int, *inputs: Any, **attributes: int) -> list[Wire]:
        """An input is a wire, a tuple of wires for a list, or else a constant of int32.

        The attributes that follow from the inputs' types and numbers are filled in.
        """
        definition = op_definition(kind)
        wires: list[Wire] = []
        for formal, given in zip(definition.input_arg, inputs, strict=True):
            group = [self._wire(item) for item in (given if formal.number_attr else [given])]
            wires += group
            if formal.number_attr:
                attributes[formal.number_attr] = len(group)
            if formal.type_attr:
                attributes[formal.type_attr] = group[0].dtype
        node = self.node(kind, wires)
        fields = {a.name: a.type.replace("int", "i") for a in definition.attr}
        for name, value in attributes.items():
            setattr(node.attr[name], fields[name], value)
        (output,) = definition.output_arg
        dtype = output.type or attributes[output.type_attr]
        return [Wire(f"{node.name}:{output.name}:{index}", dtype) for index in range(count)]

    def cast(self, wire: Wire, dtype: int) -> Wire:
        return wire if wire.dtype == dtype else self.op("Cast", wire, DstT=dtype)

    def reshape(self, wire: Wire, *sizes: Wire | int) -> Wire:
        return self.op("Reshape", wire, self.vector(*sizes))

    def vector(self, *sizes: Wire | int) -> Wire:
        fixed = all(isinstance(size, int) for size in sizes)
        return self.constant(sizes) if fixed else self.op("Pack", sizes)

    def item(self, wire: Wire, index: Wire | int) -> Wire:
        """Along the first axis."""
        return self.op("GatherV2", wire, index, 0)

    def size(self, wire: Wire, axis: int) -> Wire:
        shape = self.op("Shape", wire, out_type=INT32)
        return self.op("StridedSlice", shape, [axis], [axis + 1], [1], shrink_axis_mask=1)

    def join(self, wires: Sequence[Wire], axis: int) -> Wire:
        return self.op("ConcatV2", wires, axis) if wires[1:] else wires[0]

    def split(self, wire: Wire, sizes: Sequence[int], axis: int) -> list[Wire]:
        if len(sizes) == 1:
            return [wire]
        if len(set(sizes)) == 1:
            return self.outputs("Split", len(sizes), axis, wire, num_split=len(sizes))
        return self.outputs("SplitV", len(sizes), wire, list(sizes), axis, num_split=len(sizes))

    def loop(self, loop: CountedLoop, count: Wire, values: Mapping[str, Wire]) -> dict[str, Wire]:
        """Runs a loop `count` times, and returns its variables."""
        given = {**values, "counter": self.constant(0), "limit": count}
        node = self.node("StatelessWhile", [given[name] for name in loop.variables])
        node.attr["cond"].func.name = loop.condition.proto.signature.name
        node.attr["body"].func.name = loop.body.proto.signature.name
        results = {}
        for index, (name, (dtype, shape)) in enumerate(loop.variables.items()):
            node.attr["T"].list.type.append(dtype)
            add_shape(node.attr["output_shapes"], shape)
            results[name] = Wire(f"{node.name}:output:{index}", dtype)
        return results

    def _wire(self, item: Any) -> Wire:
        return item if isinstance(item, Wire) else self.constant(item)


class CountedLoop:
    """A counted loop as TensorFlow writes one: counter and limit first, and every shape."""

    def __init__(
        self, owner: str, name: str, variables: Mapping[str, tuple[int, Dimensions]]
    ) -> None:
        self.variables = {"counter": (INT32, ()), "limit": (INT32, ()), **variables}
        self.condition, self.body = (
            FunctionBuilder(f"{owner}_{name}_{part}", f"{name}_{part}_")
            for part in ("cond", "body")
        )
        counter, limit, *_ = (self.condition.argument(k, *v) for k, v in self.variables.items())
        self.condition.result("going", self.condition.op("Less", counter, limit))
        self.wires = {key: self.body.argument(key, *v) for key, v in self.variables.items()}

    def close(self, changed: Mapping[str, Wire]) -> None:
        """Ends the body; the variables that are not named keep their values."""
        counter = self.body.op("AddV2", self.wires["counter"], 1)
        for name, wire in {**self.wires, **changed, "counter": counter}.items():
            self.body.result(f"next_{name}", wire)


def add_shape(attribute: Any, shape: Dimensions | None) -> None:
    proto = attribute.list.shape.add(unknown_rank=shape is None)
    for size in shape or ():
        proto.dim.add(size=size)
