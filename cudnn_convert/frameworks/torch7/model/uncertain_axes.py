"""Axes that Torch7 keeps or drops by their size, where that size is free in the converted model.

nn.View and nn.Squeeze drop a batch axis of size 1. Most layers take a lone sample too and give
the same numbers. One that counts its axes from the front then works along another axis.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from cudnn_convert.frameworks.torch7.file.objects import LuaInstance
from cudnn_convert.frameworks.torch7.read.containers import ROUTES, flattened
from cudnn_convert.frameworks.torch7.read.torch7_file import Torch7File
from cudnn_convert.graph.nodes import Value

_SAMPLE_RANK_FIELDS = ("nInputDims", "numInputDims", "nInputDim", "ndim")
"""A module with one of these tells a batch from a lone sample."""
_SETTING_THE_RANK = ("View", "Reshape", "BatchNormalization")


@dataclass(frozen=True)
class Question:
    module: LuaInstance
    key: str
    placeholder: bool
    found_in: str


class UncertainAxes:
    """Several ranks of input are tried, so only the walk that is chosen opens its facts."""

    def __init__(self, document: Torch7File) -> None:
        self._document = document
        self._open: dict[Question, None] = {}
        self._uncertain: dict[str, Question] = {}
        """By name, the values whose first axis may be missing in Torch7."""
        self._current: Question | None = None
        """That of the current module's input or, once it has run, of its output."""
        self._tells_batches = False

    def answer(self, question: Question) -> bool | None:
        """What --set says."""
        answer: bool | None = self._document.about(question.module).given(question.key)
        return answer

    def ask(self, question: Question) -> None:
        self._open[question] = None

    def ask_if_it_matters(self, question: Question) -> None:
        """For the first axis of the current module's output."""
        self._current = question

    def counted_from_front(self, x: Value) -> None:
        self._current = self._current or self._uncertain.get(x.name)
        if self._current and not self._tells_batches:
            self.ask(self._current)

    @contextmanager
    def inside(self, module: LuaInstance, x: Any) -> Iterator[list[Any]]:
        """Passes the uncertainty of a module's input on to the outputs put into the list."""
        outer, outputs = (self._current, self._tells_batches), list[Any]()
        known = (self._uncertain.get(value.name) for value in flattened(x))
        sets_rank = module.name.endswith(_SETTING_THE_RANK)
        self._current = None if sets_rank else next(filter(None, known), None)
        self._tells_batches = any(map(module.flag, _SAMPLE_RANK_FIELDS))
        try:
            yield outputs
            if self._current and module.name not in ROUTES:
                self._uncertain |= {value.name: self._current for value in flattened(outputs)}
        finally:
            self._current, self._tells_batches = outer

    def leave_open(self) -> None:
        for question in self._open:
            choices = question.placeholder, not question.placeholder
            about = self._document.about(question.module)
            about.ask(question.key, choices, question.found_in, has_default=False)
