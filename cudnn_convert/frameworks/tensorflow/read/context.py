"""What the readers of cuDNN's, Keras's and other cells' stacks share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import Facts, StackFacts
from cudnn_convert.checkpoint.scopes import Scopes
from cudnn_convert.core.names import unique_name
from cudnn_convert.core.notes import Note
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.tensorflow.dataflow.cells import GraphCells
from cudnn_convert.frameworks.tensorflow.dataflow.ops import Op, producers, reach
from cudnn_convert.frameworks.tensorflow.dataflow.runs import Run
from cudnn_convert.frameworks.tensorflow.file.document import TensorFlowFile
from cudnn_convert.rnn.stack import Stack

T = TypeVar("T")


@dataclass(frozen=True)
class StackSites:
    """Where a stack sits."""

    keys: tuple[str, ...]
    """Its weights."""
    ops: tuple[Op, ...] = ()
    """Where the graph runs it; for a bidirectional Keras layer, the forward op comes first."""
    keras: tuple[tuple[str, ...], ...] = ()
    """Of a Keras layer that was read by name: each direction's keys, in the order of roles."""
    uses: Sequence[Sequence[Sequence[Run]]] = ()
    """For each place where the graph runs it, the runs by layer and direction.
    An op that computes several layers or both directions is one run."""


def sites_of(stack: Stack) -> StackSites:
    assert isinstance(stack.sites, StackSites)
    return stack.sites


class ReadContext:
    def __init__(self, checkpoint: Checkpoint, document: TensorFlowFile, facts: Facts) -> None:
        self.checkpoint, self.document, self.facts = checkpoint, document, facts
        self.named = document.unclaimed()
        """Every weight, by name."""
        self.names = {key: name for name, key in document.keys.items()}
        self.scopes = Scopes(self.named, "")
        """Finds the weights whose names start alike."""
        served = reach((value.op for value in document.served_outputs()), producers)
        self.cells = GraphCells(document.graph.ops, document.weights, served)
        self._stack_names: set[str] = set()

    def keys_of(self, names: Iterable[str]) -> list[str]:
        return [self.document.keys[name] for name in names]

    def free_name(self, name: str) -> str:
        name = unique_name(name or "rnn", self._stack_names)
        self._stack_names.add(name)
        return name

    def release_name(self, name: str) -> None:
        self._stack_names.discard(name)

    def record(self, about: StackFacts, key: str, value: T) -> T:
        """A fact that the graph shows. A checkpoint's graph is a file of its own."""
        files = self.document.files
        if files.form == "checkpoint" and files.graph:
            return about.shown(key, value, files.graph.name)
        return about.stated(key, value)

    def note_surroundings(self, name: str, message: str) -> None:
        self.checkpoint.export_notes.append(Note("surroundings", name, message))

    @contextmanager
    def claiming(self, keys: Iterable[str] = ()) -> Iterator[None]:
        """These weights are recurrent: if they make no stack, that is a refusal."""
        self.document.claimed.update(keys)
        try:
            yield
        except Refused as refusal:
            self.checkpoint.refusals.append(str(refusal))
