"""Lets the disk work while the processor does."""

from __future__ import annotations

import threading
from collections.abc import Callable


class Background:
    """Runs one call in a thread. Only `wait` reports its error; a job that fails need not wait."""

    def __init__(self, call: Callable[[], object]) -> None:
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=(call,), daemon=True)
        try:
            self._thread.start()
        except RuntimeError:  # a limit on memory or processes allows no thread
            self._run(call)

    def wait(self) -> None:
        if self._thread.is_alive():
            self._thread.join()
        if self._error:
            raise self._error

    def _run(self, call: Callable[[], object]) -> None:
        try:
            call()
        except Exception as error:
            self._error = error
