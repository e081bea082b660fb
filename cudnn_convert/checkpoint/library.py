"""What each real library offers once it has loaded a file."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from cudnn_convert.core.arrays import Array, DType
from cudnn_convert.core.silence import silenced
from cudnn_convert.errors import CheckFailed, ConvertError, Refused


class NotRunnable(Refused):
    """No library here can run the file, or it could only by running code that the file holds."""


@dataclass(frozen=True)
class ModelInput:
    name: str
    dtype: DType
    shape: tuple[int | None, ...] | None


@dataclass(frozen=True)
class RunnablePart:
    """A stack, a layer or a direction, which the library runs on its own from a zero state."""

    label: str
    input_size: int
    run: Callable[[Array], Array]
    """Time-major; output t belongs to input t."""


class Model(Protocol):
    library: str
    inputs: list[ModelInput]
    """Empty if the file holds weights alone."""

    def run(self, feeds: Mapping[str, Array], wanted: Sequence[str] = ()) -> dict[str, Array]:
        """Every output in order, and whichever of `wanted` the library can fetch as well."""

    def parts(self) -> Iterator[RunnablePart]: ...


@contextmanager
def in_library(what: str) -> Iterator[None]:
    """Keeps a library's noise off the terminal, and makes its failure the check's."""
    try:
        with silenced():
            yield
    except (ConvertError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        raise CheckFailed(f"{what} failed ({type(error).__name__}: {cause})") from error
