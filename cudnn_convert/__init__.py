"""Moves recurrent weights between cuDNN's layout and the layouts that run on a CPU."""

from cudnn_convert.api import convert, load
from cudnn_convert.checkpoint import Checkpoint
from cudnn_convert.errors import (
    CheckFailed,
    ConvertError,
    EnvironmentFault,
    Refused,
    UnreadableSource,
    UsageError,
)
from cudnn_convert.notes import Note
from cudnn_convert.report import Report
from cudnn_convert.rnn.stack import Stack
from cudnn_convert.tensor import Tensor

__version__ = "0.1.0"

__all__ = [
    "CheckFailed",
    "Checkpoint",
    "ConvertError",
    "EnvironmentFault",
    "Note",
    "Refused",
    "Report",
    "Stack",
    "Tensor",
    "UnreadableSource",
    "UsageError",
    "convert",
    "load",
]
