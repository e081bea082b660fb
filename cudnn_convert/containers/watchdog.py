"""Runs libhdf5 in a child process: on a damaged file it can crash, or loop for ever."""

from __future__ import annotations

import gc
import os
import pickle
import signal
import threading
import warnings
from collections.abc import Callable
from typing import BinaryIO, NoReturn, TypeVar

from cudnn_convert.errors import ConvertError, UnreadableSource, reading

T = TypeVar("T")
Allow = Callable[[float], object]
"""Grants the next step this many seconds of processor time."""

LIBRARY_LOCK = threading.RLock()
"""Held while this process is inside h5py, whose own lock a child would inherit as taken."""


def watched(what: str, job: Callable[[Allow], T]) -> T:
    """The job's result, which must be plain data."""
    if not hasattr(os, "fork"):
        with reading(what):
            return job(lambda seconds: None)
    receiving, sending = os.pipe()
    with os.fdopen(receiving, "rb") as answers:
        with os.fdopen(sending, "wb") as pipe, LIBRARY_LOCK, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about threads, of which the child uses none
            child = _fork()
            if not child:
                answers.close()
                _answer(what, job, pipe)
        try:
            answer = answers.read()
        except BaseException:
            os.kill(child, signal.SIGKILL)
            raise
        finally:
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code:
        fate = "never finishes reading" if code == -signal.SIGPROF else "crashes on"
        raise UnreadableSource(f"{what} is damaged: the HDF5 library {fate} it")
    result: T | ConvertError = pickle.loads(answer)  # our child's, not the file's
    if isinstance(result, ConvertError):
        raise result
    return result


def _fork() -> int:
    """The child never collects garbage: freeing an onnxruntime session of the parent's would wait
    for ever for threads that only the parent has."""
    was_enabled, child = gc.isenabled(), None
    gc.disable()
    try:
        child = os.fork()
        return child
    finally:
        if was_enabled and child != 0:
            gc.enable()


def _answer(what: str, job: Callable[[Allow], object], pipe: BinaryIO) -> NoReturn:
    try:
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        try:
            with reading(what):
                result = job(lambda seconds: signal.setitimer(signal.ITIMER_PROF, seconds))
        except ConvertError as error:
            result = error
        signal.setitimer(signal.ITIMER_PROF, 0)
        pickle.dump(result, pipe)
        pipe.flush()
        os._exit(0)
    finally:
        os._exit(1)
