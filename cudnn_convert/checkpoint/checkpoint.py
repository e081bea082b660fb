"""What a reader gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.core.record import record
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import UsageError
from cudnn_convert.rnn.stack import BufferShape, Stack

if TYPE_CHECKING:
    from cudnn_convert.graph.layers import Layer


@record
class Buffer:
    """A packed cuDNN buffer whose shape is not settled."""

    name: str
    tensor: Tensor
    candidates: tuple[BufferShape, ...]
    """The shapes that fit all that is known, likeliest first."""
    problem: str
    """Why it cannot be converted, with the flags to paste."""
    flags: tuple[str, ...]
    """Those flags: a line for each of the likeliest shapes."""


class ParsedFile:
    """A source in its own format's terms. Each framework that keeps one has a subclass."""


_Parsed = TypeVar("_Parsed", bound=ParsedFile)


@dataclass
class Checkpoint:
    """Everything in a source. Making one loads no weights."""

    path: Path
    format: str = ""
    """Filled in from the table of formats."""
    form: str = ""
    """Which of its format's forms the file has, for people: "whole model", "SavedModel"."""
    files: set[Path] = field(default_factory=set)
    """All that it consists of. A reader adds those that no name shows, such as external data."""
    stacks: list[Stack] = field(default_factory=list)
    """In the order of the data flow where that is known. Names are unique and not empty."""
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """Every other weight as the source holds it; no optimizer state or scratch."""
    layers: list[Layer] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    """These stop every conversion, but not `inspect` or `verify`."""
    refusals: list[str] = field(default_factory=list)
    """What looks recurrent but makes no stack. These stop every export; a rewrite may go on."""
    gpu_only: list[str] = field(default_factory=list)
    """Everything that keeps the source from loading or running on a CPU."""
    notes: list[Note] = field(default_factory=list)
    export_notes: list[Note] = field(default_factory=list)
    """What holds for an export of the weights, but not for a rewrite or a whole ONNX model."""
    metadata: dict[str, str] = field(default_factory=dict)
    """The file's own free-form text, which an export to the same format keeps."""
    has_graph: bool = False
    """Whether the file says how its layers are wired."""
    other_computation: list[str] = field(default_factory=list)
    """What the graph computes besides its stacks: other layers, masks, lengths, initial states.
    A model of the bare stacks would lack it."""
    model_route: str = ""
    """How to get the whole model, where this file alone does not give it."""
    facts: Facts = field(default_factory=Facts)
    """What the user said about the file, and what is still open. Writers ask it too."""
    document: ParsedFile | None = None
    """The format's parsed file, which only its own framework looks inside."""

    def parsed(self, kind: type[_Parsed]) -> _Parsed:
        """The document, as the class that its framework's reader made."""
        assert isinstance(self.document, kind), f"{self.format} has no {kind.__name__}"
        return self.document

    def chosen_stacks(self, names: Sequence[str]) -> list[Stack]:
        """Those that --stack names, or all."""
        known = [stack.name for stack in self.stacks]
        if unknown := [name for name in names if name not in known]:
            found = listed(known, 20) or "no stack"
            raise UsageError(f"--stack {unknown[0]}: the source has {found}")
        return [stack for stack in self.stacks if not names or stack.name in names]

    @property
    def needs_cudnn(self) -> bool:
        cudnn_stacks = any(stack.layout == "cudnn" for stack in self.stacks)
        return cudnn_stacks or bool(self.buffers or self.gpu_only)
