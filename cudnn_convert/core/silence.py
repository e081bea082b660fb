"""Keeps what a library prints off the terminal."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path


@contextmanager
def silenced() -> Iterator[None]:
    """Hides both streams, from C++ code too, unless CUDNN_CONVERT_DEBUG is set."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with ExitStack() as undo:
        if not os.environ.get("CUDNN_CONVERT_DEBUG"):
            # Libraries keep the stream that they find on import, so only descriptors are swapped.
            for number, stream in ((1, sys.stdout), (2, sys.stderr)):
                stream.flush()
                saved = os.dup(number)
                undo.callback(os.close, saved)
                undo.callback(os.dup2, saved, number)
                undo.callback(stream.flush)
                with Path(os.devnull).open("w") as nothing:
                    os.dup2(nothing.fileno(), number)
            undo.enter_context(redirect_stdout(sys.stderr))
            undo.enter_context(warnings.catch_warnings(action="ignore"))
        yield
