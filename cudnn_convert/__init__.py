"""Moves recurrent weights between cuDNN's layout and the layouts that run on a CPU."""

import importlib
from typing import TYPE_CHECKING

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.report import Report
from cudnn_convert.core.notes import Note
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import (
    CheckFailed,
    ConvertError,
    EnvironmentFault,
    Refused,
    UnreadableSource,
    UsageError,
)
from cudnn_convert.jobs.api import convert, inspect, load, verify
from cudnn_convert.rnn.stack import Stack

if TYPE_CHECKING:
    from cudnn_convert.checks.verify.report import Comparison, Diagnosis, VerifyReport
    from cudnn_convert.jobs.inspect import InspectReport

__version__ = "0.2.0"

__all__ = [
    "CheckFailed",
    "Checkpoint",
    "Comparison",
    "ConvertError",
    "Diagnosis",
    "EnvironmentFault",
    "InspectReport",
    "Note",
    "Refused",
    "Report",
    "Stack",
    "Tensor",
    "UnreadableSource",
    "UsageError",
    "VerifyReport",
    "convert",
    "inspect",
    "load",
    "verify",
]


def __getattr__(name: str) -> object:
    """The reports of `inspect` and `verify`, which the other jobs start faster without."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "jobs.inspect" if name == "InspectReport" else "checks.verify.report"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
