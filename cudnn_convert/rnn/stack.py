"""The canonical stack, where every reader meets every writer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

from cudnn_convert.core.arrays import FLOAT64, DType, common_dtype, is_float
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused

Cell: TypeAlias = Literal["lstm", "gru", "rnn_tanh", "rnn_relu"]
LayoutName: TypeAlias = Literal["gemm", "cudnn"]
Origin: TypeAlias = Literal["stated", "inferred", "given", "assumed", "unknown"]

GATES: dict[Cell, str] = {"lstm": "ifgo", "gru": "rzn", "rnn_tanh": "h", "rnn_relu": "h"}
"""cuDNN's gate order: input, forget, candidate, output; reset, update, candidate."""
PLAIN_CELL = "rnn"
"""Stands for rnn_tanh or rnn_relu in --set, reports and metadata, where it is not known which."""
BIAS_MODES = {"both": ("bw", "br"), "input": ("bw",), "recurrent": ("br",), "none": ()}
"""The biases that a packed buffer holds in each of cuDNN's modes."""


@dataclass(frozen=True)
class Shape:
    """A stack's cell and sizes."""

    cell: Cell
    input_size: int
    hidden_size: int
    num_layers: int = 1
    bidirectional: bool = False
    proj_size: int = 0

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def gate_rows(self) -> int:
        return len(GATES[self.cell]) * self.hidden_size

    @property
    def state_size(self) -> int:
        """The width of what one direction puts out and feeds back."""
        return self.proj_size or self.hidden_size

    @property
    def output_size(self) -> int:
        return self.directions * self.state_size

    def layer_input_size(self, layer: int) -> int:
        return self.output_size if layer else self.input_size


@dataclass(frozen=True)
class BufferShape(Shape):
    """All that the length of a packed buffer depends on."""

    biases: str = "both"
    """A key of `BIAS_MODES`."""
    skip_input: bool = False
    """The first layer passes its input to every gate unchanged, so it has no input matrices."""
    keeps_unused_matrices: bool = False
    """cuDNN 5 kept room for them all the same."""

    @staticmethod
    def of(shape: Shape) -> BufferShape:
        return shape if isinstance(shape, BufferShape) else BufferShape(**vars(shape))

    @property
    def has_first_matrices(self) -> bool:
        return self.keeps_unused_matrices or not self.skip_input


@dataclass(frozen=True)
class Variant:
    """How a cell departs from cuDNN's equations. The default is no departure."""

    activation: str | None = None
    """Of the candidate and an LSTM's output, by its Keras name; None is the cell's own."""
    recurrent_activation: str = "sigmoid"
    hard_sigmoid_slope: float = field(default=0.2, compare=False)
    """hard_sigmoid is clip(slope * x + 0.5, 0, 1): 0.2 in Keras 2, 1/6 in Keras 3."""
    reset_before: bool = False
    """A GRU whose reset gate multiplies h, not R h + b."""
    cell_clip: float | None = None
    """An LSTM whose cell state is kept within plus and minus this."""
    opaque: tuple[str, ...] = ()
    """Departures that no writer and no forward pass of ours knows, each as a noun phrase."""


@dataclass(frozen=True)
class CellWeights:
    """One direction of one layer, in cuDNN's shapes and gate order, at the source's precision."""

    w: Tensor
    """(G*H, inputs)"""
    r: Tensor
    """(G*H, H); with a projection (G*H, P)"""
    bw: Tensor | None = None
    """(G*H); None is zeros"""
    br: Tensor | None = None
    projection: Tensor | None = None
    """(P, H)"""
    peepholes: Tensor | None = None
    """(3, H): for the input, forget and output gates"""

    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}

    def folded(self) -> CellWeights:
        """For a target without projections: Q h is fed back, so R becomes R Q, in float64.

        Whoever takes the output must still multiply it by Q.
        """
        r, q = self.r.astype(FLOAT64), self.projection and self.projection.astype(FLOAT64)
        if q is None:
            return self
        product = Tensor(FLOAT64, (r.shape[0], q.shape[1]), lambda: r.load() @ q.load())
        return replace(self, r=product, projection=None)


Layers: TypeAlias = tuple[tuple[CellWeights, ...], ...]
"""By layer, then direction, forward first. Stacks that share weights have equal `layers`."""


@dataclass(frozen=True, eq=False)
class Stack:
    """Recurrent layers of one cell and width, each of which feeds the next."""

    name: str
    shape: Shape
    layers: Layers
    dtype: DType
    """The type to write. The weights keep the source's until then, so they are rounded once."""
    layout: LayoutName = "gemm"
    go_backwards: bool = False
    """Runs only from the end; output t still belongs to input t."""
    batch_first: bool | None = None
    """Whether the source feeds it (batch, time, input); None where the file does not say."""
    variant: Variant = Variant()
    origins: Mapping[str, Origin] = field(default_factory=dict)
    """Where each fact came from, by its --set key. A fact that is not listed is stated.
    The field of an "unknown" fact holds a placeholder."""
    buffer_shape: BufferShape | None = None
    """Of the packed buffer that it was read from."""
    sites: object = None
    """Where the stack sits in its format's document; only that format looks inside."""

    @staticmethod
    def build(name: str, cell: Cell, layers: Sequence[Sequence[CellWeights]]) -> Stack:
        """Takes the sizes from the weights, and refuses weights that make no stack.

        Set the other fields with `dataclasses.replace`.
        """
        first = layers[0][0]
        if first.w.ndim != 2 or first.r.ndim != 2 or not first.w.size or not first.r.size:
            raise Refused(f"{name}: {first.w.shape} and {first.r.shape} are no cell's matrices")
        shape = Shape(
            cell,
            input_size=first.w.shape[1],
            hidden_size=first.w.shape[0] // len(GATES[cell]),
            num_layers=len(layers),
            bidirectional=len(layers[0]) == 2,
            proj_size=first.r.shape[1] if first.projection else 0,
        )
        for index, layer in enumerate(layers):
            _check_layer(name, shape, index, layer)
        dtypes = {t.dtype for layer in layers for cell_ in layer for t in cell_.tensors().values()}
        return Stack(name, shape, tuple(map(tuple, layers)), common_dtype(dtypes))

    @property
    def cell(self) -> Cell:
        return self.shape.cell

    @property
    def activation(self) -> str:
        """Of the candidate, and of an LSTM's output."""
        return self.variant.activation or ("relu" if self.cell == "rnn_relu" else "tanh")

    @property
    def state_count(self) -> int:
        """An LSTM carries h and c from step to step; the other cells only h."""
        return 2 if self.cell == "lstm" else 1

    @property
    def cell_count(self) -> int:
        return self.shape.num_layers * self.shape.directions

    def is_unknown(self, key: str) -> bool:
        return self.origins.get(key) == "unknown"

    @property
    def known_cell(self) -> str:
        """The cell, or "rnn" for one of one gate whose activation is unknown."""
        unknown = self.is_unknown("cell") or self.is_unknown("activation")
        return PLAIN_CELL if unknown and self.cell.startswith("rnn") else self.cell

    @property
    def has_bias(self) -> bool:
        return any(weights.bw or weights.br for _, _, weights in self.cells())

    @property
    def has_peepholes(self) -> bool:
        return any(weights.peepholes for _, _, weights in self.cells())

    def cells(self) -> Iterator[tuple[int, int, CellWeights]]:
        """Layer, direction and weights, in cuDNN's order."""
        for index, layer in enumerate(self.layers):
            for direction, weights in enumerate(layer):
                yield index, direction, weights

    def runs_backwards(self, direction: int) -> bool:
        return bool(direction) != self.go_backwards

    def departures(self) -> list[str]:
        """Each way in which this stack is not cuDNN's cell, as a noun phrase."""
        variant = self.variant
        found = [
            variant.activation and f"the activation {variant.activation}",
            variant.recurrent_activation != "sigmoid" and f"{variant.recurrent_activation} gates",
            variant.reset_before and "a reset gate applied before the recurrent matrix",
            self.has_peepholes and "peepholes",
            variant.cell_clip is not None and f"a cell state clipped at {variant.cell_clip:g}",
            *variant.opaque,
        ]
        return [phrase for phrase in found if isinstance(phrase, str)]

    def known_departures(self) -> list[str]:
        """Without those that only a placeholder has."""
        fields = {key: key for key in ("activation", "recurrent_activation", "cell_clip")}
        fields["reset_after"] = "reset_before"
        usual = {name: getattr(Variant(), name) for k, name in fields.items() if self.is_unknown(k)}
        return replace(self, variant=replace(self.variant, **usual)).departures()

    def require_standard(self, target: str, *, projection: bool = True) -> None:
        """Refuses a stack that a target with only cuDNN's cells would compute differently."""
        departures = self.departures()
        if self.shape.proj_size and not projection:
            departures.append("a projection")
        if not departures:
            return
        message = (
            f"the recurrent layer {self.name} has {' and '.join(departures)}, "
            f"which {target} cannot express"
        )
        if not self.variant.opaque:
            message += ". ONNX (.onnx) and PyTorch source (.py) can"
        for key, usual in (("recurrent_activation", "sigmoid"), ("activation", "tanh")):
            is_unusual = getattr(self.variant, key) != getattr(Variant(), key)
            if is_unusual and self.origins.get(key) in ("assumed", "inferred"):
                message += f". The weights do not show its {key}; if it is {usual}, pass "
                message += f"--set {key}={usual}"
        raise Refused(message)


def _check_layer(name: str, shape: Shape, index: int, layer: Sequence[CellWeights]) -> None:
    if len(layer) != shape.directions:
        raise Refused(f"{name}: layer {index} has {len(layer)} of {shape.directions} directions")
    shapes = {
        "w": ("input matrix", (shape.gate_rows, shape.layer_input_size(index))),
        "r": ("recurrent matrix", (shape.gate_rows, shape.state_size)),
        "bw": ("input bias", (shape.gate_rows,)),
        "br": ("recurrent bias", (shape.gate_rows,)),
        "projection": ("projection", (shape.proj_size, shape.hidden_size)),
        "peepholes": ("peepholes", (3, shape.hidden_size)),
    }
    for weights in layer:
        if shape.proj_size and (weights.projection is None or shape.cell != "lstm"):
            raise Refused(f"{name}: a projection needs an LSTM, and a matrix in every layer")
        for part, tensor in weights.tensors().items():
            label, expected = shapes[part]
            if not is_float(tensor.dtype):
                raise Refused(f"{name}: the {label} is {tensor.dtype.name}, not floating-point")
            if tensor.shape != expected:
                raise Refused(
                    f"{name}: the {label} of layer {index} has the shape {tensor.shape}, "
                    f"where a {shape.cell} of {shape.hidden_size} units needs {expected}"
                )
