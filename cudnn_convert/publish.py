"""Writes beside the destination and renames, so that the destination is whole or as it was."""

from __future__ import annotations

import filecmp
import os
import shutil
import signal
import stat
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from cudnn_convert.errors import EnvironmentFault, UsageError

STOP_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)]


def refuse_existing(path: Path, force: bool) -> None:
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise UsageError(f"{path} is not a regular file; for standard output, pass -")
    if os.path.lexists(path) and not force:
        raise UsageError(f"{path} exists; pass --force to replace it")


class Staging:
    """A hidden folder beside the destination: `new` for the output, `old` for what it replaces."""

    def __init__(self, root: Path, destination: Path) -> None:
        self._new, self._old = root / "new", root / "old"
        self._destination = destination
        self._new.mkdir()
        self.path = self._new / destination.name
        """Where to write the output. Companions go beside it."""
        self.holds_old_data = False

    def files(self) -> list[Path]:
        """Where each file or folder that was written will be."""
        return [self._destination.parent / name for name in sorted(os.listdir(self._new))]

    def check(self, obsolete: Sequence[str], force: bool) -> None:
        """Refuses to replace anything, companions included, without --force."""
        folder = self._destination.parent
        for path in (*self.files(), *(folder / name for name in obsolete)):
            refuse_existing(path, force or self._is_same_companion(path))
        for path in self.files():
            if path.is_dir() and not (self._new / path.name).is_dir():
                raise UsageError(f"{path} is a folder; name a file, or use --out-dir")

    def publish(self, obsolete: Sequence[str], force: bool) -> None:
        self._settle()
        self.check(obsolete, force)
        folder = self._destination.parent
        names: list[Path] = []
        for entry in sorted(self._new.iterdir()):
            # An existing folder may hold more than the model, so only our entries are replaced.
            merge = (folder / entry.name).is_dir()
            names += [p.relative_to(self._new) for p in (entry.iterdir() if merge else [entry])]
        old = [
            n for n in dict.fromkeys([*names, *map(Path, obsolete)]) if os.path.lexists(folder / n)
        ]
        if old == names and len(names) == 1 and (self._new / names[0]).is_file():
            old = []  # one rename replaces one file atomically
        # All that is old leaves before anything new arrives, so the two never mix.
        moves = [(folder / name, self._old / name) for name in old]
        moves += [(self._new / name, folder / name) for name in names]
        with _signals_deferred():
            self._move(moves)
            with suppress(OSError):  # not every file system can sync a folder
                _sync(folder)

    def _is_same_companion(self, path: Path) -> bool:
        """Two epochs of one MXNet model write the same symbol file, and that is no conflict."""
        new = self._new / path.name
        both = new != self.path and new.is_file() and path.is_file()
        return both and filecmp.cmp(new, path, shallow=False)

    def _settle(self) -> None:
        """Puts the data on the disk, with the permissions that a new file would get."""
        mode = stat.S_IMODE(self._new.stat().st_mode) & 0o666
        for path in self._new.rglob("*"):
            if path.is_file():
                with suppress(PermissionError):  # FAT and some shares have no modes
                    path.chmod(mode)
                _sync(path)

    def _move(self, moves: Sequence[tuple[Path, Path]]) -> None:
        done: list[tuple[Path, Path]] = []
        self.holds_old_data = True
        try:
            for origin, goal in moves:
                goal.parent.mkdir(parents=True, exist_ok=True)
                os.replace(origin, goal)
                done.append((origin, goal))
        except OSError:
            for origin, goal in reversed(done):
                os.replace(goal, origin)
            self.holds_old_data = False
            raise
        self.holds_old_data = False


@contextmanager
def staged(destination: Path) -> Iterator[Staging]:
    """Removes all that was not published, and reports the disk's faults as the environment's."""
    root, staging = None, None
    try:
        with _signals_deferred():
            root = Path(tempfile.mkdtemp(prefix=_prefix(os.getpid()), dir=destination.parent))
        staging = Staging(root, destination)
        yield staging
    except OSError as fault:
        cause = os.strerror(fault.errno) if fault.errno else str(fault)
        if not destination.parent.is_dir():
            cause = f"the folder {destination.parent} does not exist"
        if root and staging and staging.holds_old_data:
            cause += f"; what it held before is in {root / 'old'}"
        raise EnvironmentFault(f"cannot write {destination}: {cause}") from fault
    except MemoryError as fault:
        raise EnvironmentFault(f"cannot write {destination}: out of memory") from fault
    finally:
        with _signals_deferred():
            if root and not (staging and staging.holds_old_data):
                shutil.rmtree(root, ignore_errors=True)


def remove_leftovers(destination: Path, process: int) -> Path | None:
    """Cleans up after a process that died; if it had moved old data aside, says where that is."""
    for root in destination.parent.glob(_prefix(process) + "*"):
        if (root / "old").exists():
            return root / "old"
        shutil.rmtree(root, ignore_errors=True)
    return None


def _prefix(process: int) -> str:
    return f".cudnn-convert-{process}-"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDWR if path.is_file() else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Holds Ctrl-C and SIGTERM back until the block is over."""
    caught: list[int] = []
    handled = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    before = {
        number: signal.signal(number, lambda number, _: caught.append(number))
        for number in handled
        if signal.getsignal(number) is not None
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if caught:
            signal.raise_signal(caught[0])
