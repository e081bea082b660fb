"""The body of one forward method: which values get a variable, and what those are called."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from cudnn_convert.core.arrays import Array, DType, is_float
from cudnn_convert.core.names import UniqueNames
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.pytorch.write.module.source import ModelClass, ModuleSpec, templates
from cudnn_convert.frameworks.pytorch.write.syntax import (
    ATOM,
    INDENT,
    LINE_LENGTH,
    RESERVED,
    Code,
    call,
    identifier,
    literal,
    statement_lines,
)
from cudnn_convert.graph.nodes import GraphWeight, Value
from cudnn_convert.graph.tracing import Graph

LONGEST_VARIABLE = 20
_METHOD_DEPTH = 2
_LONGEST_INLINED = 52
_LARGEST_WRITTEN_OUT = 16
"""A constant with more elements goes into the weights file."""
_VARIABLE = re.compile(r"(?<![\w.\"])[A-Za-z_]\w*\b(?!=)")


@dataclass
class Statement:
    depth: int
    prefix: str
    """Such as `y = ` or `return `."""
    expression: str
    suffix: str = ""
    """The colon of a loop."""
    result: str = ""
    """The variable of its main result, which may be called `x` if that name is free."""


class MethodBody:
    """Holds the code of each value. One that is used once waits to be inlined where it is used."""

    def __init__(self, graph: Graph, owner: ModelClass, uses: Counter[Value]) -> None:
        self.graph, self.owner, self.file, self.uses = graph, owner, owner.file, uses
        self.parameters: dict[Value, Code] = {}
        self.statements: list[Statement] = []
        self.depth = _METHOD_DEPTH
        self.path = ""
        """Of the layer whose code is being written. Variables are named after it."""
        self.constants: dict[Value, Array] = {}
        """Those that were computed from the graph's literals."""
        self.sizes: dict[Value, list[Code]] = {}
        """Small integer values, as Python's own numbers."""
        self.rows: dict[Value, tuple[Code, int, int]] = {}
        """Values that are one row of a tensor, with that tensor, their index and its length."""
        self.kept_rows: dict[Value, tuple[Code, int, int]] = {}
        """Likewise for rows that have their first axis again, to be joined."""
        self._names = UniqueNames({*RESERVED, *templates(), "x", "_"})
        self._codes: dict[Value, Code] = {}
        self._waiting: dict[Value, str] = {}
        self._taken: list[Value] = []

    def new_variable(self, path: str, fallback: str = "y") -> Code:
        name = self.owner.short_name(path, fallback, LONGEST_VARIABLE).lower()
        name = {"input": "inputs", "x": "x_in"}.get(name, name)
        claimed = self._names.claim(name)
        if len(claimed) > LONGEST_VARIABLE:  # its number has made it too long for the lines
            claimed = self._names.claim(identifier(name, fallback, LONGEST_VARIABLE - len("_99")))
        return Code(claimed)

    def add_parameter(self, value: Value, path: str) -> Code:
        self.parameters[value] = self._codes[value] = self.new_variable(path, "inputs")
        return self._codes[value]

    def add(self, prefix: str, code: Code, suffix: str = "", result: Code | None = None) -> None:
        is_main = result and self.depth == _METHOD_DEPTH and not result.text.startswith("mask")
        main = str(result) if is_main else ""
        self.statements.append(Statement(self.depth, prefix, code.text, suffix, main))

    def assign(self, code: Code, path: str = "") -> Code:
        """The code's result as a variable."""
        if code.text.isidentifier():
            return code
        variable = self.new_variable(path or self.path)
        self.add(f"{variable} = ", code, result=variable)
        return variable

    def bind(self, value: Value, code: Code) -> None:
        """For code that costs nothing to repeat."""
        self._codes[value] = code

    def define(self, value: Value, write: Callable[[], Code]) -> None:
        """Gives a value the code that `write` makes, with as much inlined as fits a line."""
        code = self.fitted(write, LONGEST_VARIABLE + len(" = "))
        name = "mask" if value.dtype.kind == "b" else self.path
        if self.uses[value] == 1 and len(code.text) <= _LONGEST_INLINED:
            self._codes[value], self._waiting[value] = code, name
        else:
            self._codes[value] = self.assign(code, name)

    def fitted(self, write: Callable[[], Code], prefix_length: int) -> Code:
        """Gives operands their own lines, the longest first, until the code fits on one."""
        while True:
            self._taken = []
            code = write()
            room = LINE_LENGTH - len(INDENT) * self.depth - prefix_length
            # A call can be spread over lines, so an attribute in it needs no variable.
            simple = r"[\w.]+" if code.text.endswith(")") and code.precedence == ATOM else r"\w+"
            long = [v for v in self._taken if not re.fullmatch(simple, self._codes[v].text)]
            if len(code.text) <= room or not long:
                return code
            self.variable(max(long, key=lambda value: len(self._codes[value].text)))

    def constant(self, value: Value | None) -> Array | None:
        return None if value is None else self.constants.get(value, self.graph.literals.get(value))

    def operand(self, value: Value | None, rank: int = 0) -> Code:
        """A tensor, or a plain number if that broadcasts alike against a tensor of this rank."""
        assert value
        if self.is_number(value, rank):
            array = self.constant(value)
            return self.sizes[value][0] if array is None else literal(_plain(array.ravel()[0]))
        return self.tensor(value)

    def is_number(self, value: Value | None, rank: int = 0) -> bool:
        known = value in self.sizes or self.constant(value) is not None
        return bool(value and known and value.rank <= rank and set(value.shape) <= {1})

    def tensor(self, value: Value | None) -> Code:
        assert value
        if value not in self._codes:
            self._codes[value] = self._made(value)
        self._taken.append(value)
        return self._codes[value]

    def variable(self, value: Value | None) -> Code:
        """For code that mentions the value more than once."""
        assert value
        self._codes[value] = self.assign(self.tensor(value), self._waiting.pop(value, ""))
        return self._codes[value]

    def finish_modules(self, values: Iterable[Value]) -> None:
        """Gives those of the values that call a module their own lines."""
        self.finish_waiting([v for v in values if "self." in self._codes.get(v, Code("")).text])

    @contextmanager
    def indented(self) -> Iterator[None]:
        """For the body of a loop. What is first written inside it must not be used outside."""
        before = dict(self._codes)
        self.depth += 1
        yield
        self.depth -= 1
        self._codes = before

    def copy(self, code: Code, avoid: Sequence[Code]) -> Code:
        """The variable itself, or a copy if it is one of those that are about to change."""
        if code not in avoid:
            return code
        variable = self.new_variable("previous")
        self.add(f"{variable} = ", code)
        return variable

    def finish_waiting(self, values: Sequence[Value]) -> None:
        """Computes these now, as they would otherwise be computed at each step of a loop."""
        for value in filter(self._waiting.__contains__, values):
            self.variable(value)

    def integers(self, value: Value | None) -> list[Code]:
        """A vector of sizes or axes."""
        assert value
        if (array := self.constant(value)) is not None:
            return [literal(number) for number in array.ravel().tolist()]
        if value in self.sizes:
            return self.sizes[value]
        vector = self.variable(value)
        items = (
            [vector.at(index) for index in range(value.shape[0] or 0)] if value.rank else [vector]
        )
        return [call("int", item) for item in items]

    def size(self, value: Value, axis: int) -> Code:
        """From an input that has the same axis, if there is one: that keeps the code short."""
        dim = value.dims[axis]
        if isinstance(dim, int):
            return literal(dim)
        for parameter, code in self.parameters.items():
            if dim is not None and dim in parameter.dims:
                return code.size(parameter.dims.index(dim))
        return self.variable(value).size(axis)

    def zeros(self, shape: Iterable[Code], dtype: DType) -> Code:
        """In the type and on the device of an input of that type, if there is one."""
        for parameter, code in self.parameters.items():
            if parameter.dtype == dtype and not self.graph.is_state(parameter):
                return code.method("new_zeros", *shape)
        return call("torch.zeros", *shape, **self.placed(dtype))

    def placed(self, dtype: DType) -> dict[str, Code]:
        """The keywords for a new tensor."""
        first = next(iter(self.parameters.values()), Code("next(self.parameters())"))
        return {"dtype": dtype_code(dtype), "device": Code(f"{first}.device")}

    def lines(self) -> list[str]:
        self._drop_unread()
        self._return_directly()
        self._reuse_x()
        lines = []
        for each in self.statements:
            wrapped = statement_lines(each.prefix, each.expression, each.depth)
            lines += [*wrapped[:-1], wrapped[-1] + each.suffix]
        return lines

    def _drop_unread(self) -> None:
        """Removes what was assigned for code that was then written again, shorter."""
        reads = Counter(n for each in self.statements for n in _VARIABLE.findall(each.expression))
        kept = []
        for each in reversed(self.statements):
            name = each.prefix.removesuffix(" = ")
            if name.isidentifier() and not reads[name]:
                reads.subtract(_VARIABLE.findall(each.expression))
            else:
                kept.append(each)
        self.statements = kept[::-1]

    def _return_directly(self) -> None:
        """Joins `y = ...` and `return y`."""
        if len(self.statements) < 2:
            return
        before, last = self.statements[-2:]
        if (before.prefix, before.depth) == (f"{last.expression} = ", last.depth):
            self.statements[-2:] = [Statement(last.depth, last.prefix, before.expression)]

    def _reuse_x(self) -> None:
        """Calls `x` each result that only the next statement reads, and without another one."""
        reads = [set(_VARIABLE.findall(each.expression)) for each in self.statements]
        readers = Counter(name for names in reads for name in names)
        read_once = {each.result for each in self.statements if readers[each.result] == 1}
        renamed = {
            each.result
            for each, reader, names in zip(
                self.statements, self.statements[1:], reads[1:], strict=False
            )
            if reader.depth == _METHOD_DEPTH and names & read_once == {each.result}
        }
        for each in self.statements:
            each.prefix, each.expression = (
                _VARIABLE.sub(lambda name: "x" if name[0] in renamed else name[0], text)
                for text in (each.prefix, each.expression)
            )

    def _made(self, value: Value) -> Code:
        """A weight, a constant or some sizes, as a tensor."""
        if value in self.graph.weights:
            return self._parameter(self.graph.weights[value])
        array = self.constant(value)
        if array is None:
            numbers = self.sizes[value] if value.rank else self.sizes[value][0]
            return call("torch.tensor", numbers, **self.placed(value.dtype))
        key = array.dtype, array.shape, array.tobytes()
        dtype = None if array.dtype.name in ("float32", "int64") else dtype_code(array.dtype)
        if array.size > _LARGEST_WRITTEN_OUT:
            stored = Tensor.of(array)
            return self.owner.buffer(key, f"{self.path}_constant", zeros_like(stored), stored)
        written_out = call("torch.tensor", _plain(array), dtype=dtype)
        return self.owner.buffer(key, f"{self.path}_constant", written_out, None)

    def _parameter(self, weight: GraphWeight) -> Code:
        tensor, path = weight.tensor, weight.scope.path
        path = self.graph.readable_names.get(path, path)
        path = path if weight.label in path else f"{path}_{weight.label}"
        if not is_float(tensor.dtype):
            return self.owner.buffer(tensor, path, zeros_like(tensor), tensor)
        # A transpose of a weight that the model has already must train with that.
        held = (entry for entry in tensor.transposes.items() if self.file.holds(entry[1]))
        order, stored = next(held, ((), tensor))
        frozen = () if weight.scope.trainable else ("",)
        module = ModuleSpec(
            call("nn.Parameter", fresh_weight(weight.label, stored)), {"": stored}, frozen
        )
        code = self.owner.attribute(path, "weight", module)
        return code.method("permute", *np.argsort(order).tolist()) if order else code


def fresh_weight(label: str, tensor: Tensor) -> Code:
    """What a weight that belongs to no torch.nn module starts as."""
    shape = tensor.shape or [()]
    if re.search("gamma|scale|variance", label):
        return call("torch.ones", *shape)
    if tensor.ndim < 2:
        return call("torch.zeros", *shape)
    return call("torch.normal", 0.0, 0.05, tensor.shape)


def zeros_like(tensor: Tensor) -> Code:
    return call("torch.zeros", tensor.shape, dtype=dtype_code(tensor.dtype))


def dtype_code(dtype: DType) -> Code:
    return Code(f"torch.{dtype.name}")


def _plain(array: Array) -> object:
    """Python's numbers, with the fewest digits that give these values back."""
    if array.ndim:
        return [_plain(row) for row in array]
    return float(str(array)) if is_float(array.dtype) else array.item()
