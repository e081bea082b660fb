"""How a framework declares a format: its properties, and lazy references to its parts."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.checkpoint.settings import Key
from cudnn_convert.containers.probe import Probe
from cudnn_convert.core.arrays import Array, DType
from cudnn_convert.core.record import record
from cudnn_convert.errors import reading
from cudnn_convert.rnn.stack import LayoutName

if TYPE_CHECKING:
    from cudnn_convert.checkpoint.builder import Builder
    from cudnn_convert.checkpoint.export import Export, Written
    from cudnn_convert.checkpoint.library import Model
    from cudnn_convert.checkpoint.options import Options


class Reader(Protocol):
    def read(self, path: Path, facts: Facts) -> Checkpoint: ...


class Writer(Protocol):
    def write(self, export: Export, destination: Path, options: Options) -> Written:
        """`destination` has its final name in an empty folder; all of that folder is published."""


class Rewriter(Protocol):
    def rewrite(self, source: Checkpoint, destination: Path, options: Options) -> Written:
        """Like `Writer.write`, but keeps the whole model."""

    def check_structure(self, source: Checkpoint, output: Checkpoint, options: Options) -> None:
        """Raises `CheckFailed` unless all that the rewrite had to leave alone is as it was."""


class ModelReader(Protocol):
    def build(self, source: Checkpoint, options: Options) -> Builder:
        """The source's whole model as a graph, at `options.graph_dtype`."""


class ModelWriter(Protocol):
    def graph_dtype(self, source: Checkpoint, options: Options) -> DType:
        """The type in which the graph is to hold its weights."""

    def write_model(self, graph: Builder, destination: Path, options: Options) -> Written: ...

    def run_samples(self, path: Path, samples: Sequence[Sequence[Array]]) -> list[list[Array]]:
        """What the written model gives for each list of inputs. The reference format has none."""


class Runner(Protocol):
    NEEDS_CPU_FORM: bool

    def load(self, checkpoint: Checkpoint, exported: bool) -> Model:
        """Opens the file in its real library."""


class Parts(NamedTuple):
    """Modules of a framework's package, imported on demand. None is an ability that it lacks."""

    package: str
    read: str | None = None
    write: str | None = None
    rewrite: str | None = None
    read_model: str | None = None
    write_model: str | None = None
    run: str | None = None

    def load(self, module: str | None) -> Any:
        return importlib.import_module(f"{self.package}.{module}")


def _no_files(path: Path) -> Iterable[Path]:
    return ()


def _same_name(name: str) -> str:
    return name


@record
class Format:
    name: str
    summary: str
    extensions: tuple[str, ...]
    """Those that choose it as the target."""
    recognise: Callable[[Probe], bool] | None
    """Goes by content, and imports nothing heavy. None for a format that is never a source."""
    parts: Parts
    layouts: tuple[LayoutName, ...] = ("gemm", "cudnn")
    """The first is the default."""
    family: str = ""
    """Formats of one family name and shape their tensors alike."""
    extra: str | None = None
    """The extra that it needs installed."""

    source_flags: frozenset[str] = frozenset()
    """The flags that apply only to some sources, and do to this one."""
    target_flags: frozenset[str] = frozenset()
    """Likewise for a target, in its default layout."""
    fact_keys: Mapping[str, Key] = field(default_factory=dict)
    """Its own --set keys."""
    can_stay_open: frozenset[str] = frozenset()
    """The facts that its files need not state, so that an export to it is right without them."""

    carries: bool = False
    """Whether an export takes the other tensors along."""
    takes_layers: bool = False
    """Whether an export gives the ordinary layers this format's own names and shapes."""
    is_state_dict: bool = False
    """Whether it holds torch.nn's tensors and no model."""
    runnable: bool = False
    """Whether an export is a model that its framework runs as it is."""
    holds_any_array: bool = False
    """Whether its files are more often data than weights."""
    lacks_tensors: Callable[[Probe], bool] | None = None
    """Tells a file of settings in this format from a checkpoint, without reading it."""
    folds_projections: bool = False
    """Whether it holds an LSTM's projection multiplied into the recurrent matrix."""
    regroups_calls: bool = False
    """Whether a layer that is called twice may have another number of stacks here."""
    reverses_backward_output: bool = False
    """Whether a backward layer gives its outputs in the order of processing."""

    other_extensions: tuple[str, ...] = ()
    """Further ones that its files have. They do not choose it as the target."""
    usual_extension: str = ""
    """For an output that we name, where that is not the first of `extensions`."""
    single_file_extension: str = ""
    """For standard output, where the usual form is several files."""
    needs_extension: bool = False
    """Whether an output that we name must have one of `extensions`, whatever the source had."""
    checkpoint_name: Callable[[str], str] = _same_name
    """From the name of one of a checkpoint's files to the name of the checkpoint."""
    companions: Callable[[Path], Iterable[Path]] = _no_files
    """The other files that may belong to the checkpoint of this name, judged without reading it.
    Shards that an index lists need no mention."""
    rewritten_ending: Callable[[Checkpoint], str | None] | None = None
    """How the name of a rewrite that `inspect` suggests ends, or None if a rewrite would fail."""

    @property
    def extension(self) -> str:
        return self.usual_extension or self.extensions[0]

    @property
    def rewrites(self) -> bool:
        return self.parts.rewrite is not None

    @property
    def is_written(self) -> bool:
        return bool(self.parts.write or self.parts.write_model)

    def same_family(self, other: Format) -> bool:
        return (self.family or self.name) == (other.family or other.name)

    def read(self, path: Path, facts: Facts) -> Checkpoint:
        reader: Reader = self.parts.load(self.parts.read)
        with reading(path):
            checkpoint = reader.read(path, facts)
        checkpoint.format, checkpoint.facts = self.name, facts
        return checkpoint

    def writer(self) -> Writer:
        part: Writer = self.parts.load(self.parts.write)
        return part

    def rewriter(self) -> Rewriter:
        part: Rewriter = self.parts.load(self.parts.rewrite)
        return part

    def model_reader(self) -> ModelReader:
        part: ModelReader = self.parts.load(self.parts.read_model)
        return part

    def model_writer(self) -> ModelWriter:
        part: ModelWriter = self.parts.load(self.parts.write_model)
        return part

    def runner(self) -> Runner:
        part: Runner = self.parts.load(self.parts.run)
        return part
