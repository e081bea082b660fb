"""The table of formats.

Each format is a package. Its `__init__` imports nothing heavy and offers
`recognise(probe) -> str | None` and, if it has --set keys of its own, `FACT_KEYS`. Its `reader`,
`writer` and `rewriter` are imported on demand.
"""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, cast

from cudnn_convert.checkpoint import Checkpoint
from cudnn_convert.containers.probe import Probe
from cudnn_convert.errors import UsageError, reading
from cudnn_convert.export import Export, Written
from cudnn_convert.facts import Facts
from cudnn_convert.open_facts import WEIGHT_NEUTRAL
from cudnn_convert.options import Options
from cudnn_convert.rnn.stack import LayoutName
from cudnn_convert.settings import KEYS, Key, Setting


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


class Folder(Protocol):
    def own_files(self, checkpoint: Checkpoint) -> tuple[Path, set[Path]]:
        """Of a checkpoint that was named by its folder: the file that names it too, and all of its
        files and folders."""


@dataclass(frozen=True)
class Format:
    name: str
    summary: str
    extensions: tuple[str, ...]
    """Those that choose it as the target."""
    layouts: tuple[LayoutName, ...] = ("gemm", "cudnn")
    """The first is the default."""
    family: str = ""
    """Formats of one family name and shape their tensors alike."""
    carries: bool = False
    """Whether an export takes the other tensors along."""
    rewrites: bool = False
    extra: str | None = None
    """The extra that it needs installed."""
    usual_extension: str = ""
    """For an output that we name, where no extension chooses this format."""
    other_extensions: tuple[str, ...] = ()
    """Further ones that its own files have. They do not choose it as the target."""
    can_stay_open: frozenset[str] = frozenset()
    """The facts that an export to it is right without, because it need not state them."""
    runnable: bool = False
    """Whether an export is a model that its framework runs as it is."""
    holds_any_array: bool = False
    """Whether its files are more often data than weights."""

    @property
    def package(self) -> str:
        return f"{__name__}.{self.name.partition('-')[0]}"

    @property
    def extension(self) -> str:
        return self.usual_extension or self.extensions[0]

    def same_family(self, other: Format) -> bool:
        return (self.family or self.name) == (other.family or other.name)

    def recognises(self, probe: Probe) -> bool:
        return bool(importlib.import_module(self.package).recognise(probe) == self.name)

    def read(self, path: Path, facts: Facts) -> Checkpoint:
        reader = cast(Reader, importlib.import_module(f"{self.package}.reader"))
        with reading(path):
            checkpoint = reader.read(path, facts)
        checkpoint.format, checkpoint.facts = self.name, facts
        return checkpoint

    def folder(self) -> Folder:
        return cast(Folder, importlib.import_module(f"{self.package}.folder"))

    def writer(self) -> Writer:
        return cast(Writer, importlib.import_module(f"{self.package}.writer"))

    def rewriter(self) -> Rewriter:
        return cast(Rewriter, importlib.import_module(f"{self.package}.rewriter"))


TORCH_FAMILY = "torch.nn"

# Detection tries them in this order, so those without a magic number come last.
# fmt: off
FORMATS = {entry.name: entry for entry in (
    Format("pytorch", "PyTorch state dicts, checkpoints and whole modules", (".pt", ".pth"),
           ("gemm",), TORCH_FAMILY, carries=True, extra="torch", can_stay_open=WEIGHT_NEUTRAL,
           other_extensions=(".th", ".tar", ".pkl", ".pickle")),
    Format("safetensors", "safetensors with torch.nn's names, also sharded", (".safetensors",),
           ("gemm",), TORCH_FAMILY, carries=True, can_stay_open=WEIGHT_NEUTRAL),
    Format("npz", "NumPy archive with torch.nn's names", (".npz",), ("gemm",), TORCH_FAMILY,
           carries=True, can_stay_open=WEIGHT_NEUTRAL, holds_any_array=True),
    Format("raw", "one packed cuDNN buffer as .npy", (".npy",), ("cudnn",),
           can_stay_open=WEIGHT_NEUTRAL, holds_any_array=True),
    Format("keras", "Keras 3 archive", (".keras",), ("gemm",), "keras",
           rewrites=True, runnable=True),
    Format("keras-h5", "Keras HDF5: whole model, weights only or .weights.h5", (".h5", ".hdf5"),
           family="keras", rewrites=True, runnable=True, other_extensions=(".hd5", ".hdf")),
    Format("mxnet", "MXNet .params, with or without its symbol", (".params",),
           carries=True, rewrites=True, runnable=True, other_extensions=(".json",)),
    Format("crosstalk", "CNTK crosstalk RnnArgs pickle", (), ("gemm",), usual_extension=".pkl",
           other_extensions=(".pkl", ".pickle")),
    Format("singa", "Apache SINGA zip, snapshot or pickle", (),
           carries=True, rewrites=True, usual_extension=".zip",
           other_extensions=(".zip", ".pkl", ".pickle")),
    Format("torch7", "Torch7 objects, binary or ASCII", (".t7",), rewrites=True, runnable=True,
           other_extensions=(".th", ".t7b")),
    Format("cntk", "CNTK v2 models, and the stacks of v1 models", (".cntk",),
           rewrites=True, runnable=True),
    Format("onnx", "ONNX models", (".onnx",), ("gemm",), rewrites=True, runnable=True),
    Format("tensorflow", "TensorFlow checkpoints, frozen graphs and SavedModels", (".ckpt", ".pb"),
           carries=True, rewrites=True, extra="tensorflow", other_extensions=(".pbtxt",)),
)}
# fmt: on


def format_named(name: str) -> Format:
    if name not in FORMATS:
        raise UsageError(f"{name!r} is not a format; choose from {', '.join(FORMATS)}")
    return FORMATS[name]


def parse_setting(text: str) -> Setting:
    """One --set value, with the keys of every format."""
    return Setting.parse(text, fact_keys())


def fact_keys() -> dict[str, Key]:
    packages = (importlib.import_module(entry.package) for entry in FORMATS.values())
    own = (getattr(package, "FACT_KEYS", {}) for package in packages)
    return KEYS | {name: key for keys in own for name, key in keys.items()}
