"""The errors that a user can meet, each with its exit code. Anything else is a bug of ours."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from cudnn_convert.checkpoint.report import Report

_PARSERS = frozenset(
    {
        "_compression",
        "ast",
        "bz2",
        "gzip",
        "lzma",
        "tarfile",
        "google",
        "h5py",
        "json",
        "onnx",
        "pickle",
        "safetensors",
        "tensorflow",
        "torch",
        "zipfile",
    }
)


class ConvertError(Exception):
    """Base of every error that has a cause outside this program."""

    exit_code: ClassVar[int]
    kind: ClassVar[str]
    report: Report | None = None
    """What was known when the job failed."""


class CheckFailed(ConvertError):
    """Two things that should compute the same do not."""

    exit_code = 1
    kind = "check_failed"


class UsageError(ConvertError):
    """The options contradict each other, the source or the destination."""

    exit_code = 2
    kind = "usage"


class UnreadableSource(ConvertError):
    """The source is missing, unknown, damaged or past a limit."""

    exit_code = 3
    kind = "unreadable"


class NoCheckpoint(UnreadableSource):
    """An archive holds only other files. Among many sources it is skipped."""


class Refused(ConvertError):
    """No exact conversion exists, or a fact is missing."""

    exit_code = 4
    kind = "refused"


class EnvironmentFault(ConvertError):
    """The output cannot be written, or an optional package is missing."""

    exit_code = 5
    kind = "environment"


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Blames the file for whatever a library's parser raises: they fail on damage in every way.

    An error in our own code does not show that the file is damaged, so it is a refusal.
    """
    try:
        yield
    except ConvertError:
        raise
    except OSError as error:
        raise UnreadableSource(f"cannot read {what}: {error.strerror or error}") from error
    except MemoryError as error:
        raise UnreadableSource(f"{what} needs more memory than this process may use") from error
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error)[:300]}"
        if module := _own_origin(error):
            raise Refused(
                f"cudnn-convert does not understand something in {what} ({cause}, in {module}). "
                "If its own framework loads the file, this is a bug: please report it"
            ) from error
        raise UnreadableSource(f"{what} is damaged or of an unknown kind ({cause})") from error


def _own_origin(error: Exception) -> str | None:
    """Our module that raised the error, unless a library did so as it parsed the file."""
    if type(error).__module__ != "builtins" or isinstance(error, UnicodeError | EOFError):
        return None
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules = [str(frame.f_globals.get("__name__")) for frame in frames]
    ours = [index for index, name in enumerate(modules) if name.startswith(f"{__package__}.")]
    called = {name.partition(".")[0] for name in modules[ours[-1] + 1 :]}
    return None if called & _PARSERS else modules[ours[-1]]
