"""Writes beside the destination and renames, so that the destination is whole or as it was."""

from __future__ import annotations

import errno
import filecmp
import os
import shutil
import signal
import stat
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from cudnn_convert.core.background import Background
from cudnn_convert.errors import EnvironmentFault, UsageError

STOP_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)]
_SECONDS_BETWEEN_SYNCS = 0.05


def refuse_existing(path: Path, force: bool) -> None:
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise UsageError(f"{path} is not a regular file; for standard output, pass -")
    if path.is_symlink() and not path.exists():
        raise UsageError(f"{path} is a link to a missing file; remove the link, or name its target")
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

    @contextmanager
    def syncing(self) -> Iterator[None]:
        """Keeps the disk busy with the output while the block writes and checks it.

        `publish` syncs again, which is then quick. An error is raised here, because the system
        reports it only once.
        """
        done = threading.Event()

        def sync_until_done() -> None:
            # Without a thread of its own it would never end. On Windows, a file that is open to
            # be synced is closed to some libraries.
            is_possible = threading.current_thread() is not caller and os.name == "posix"
            while is_possible and not done.wait(_SECONDS_BETWEEN_SYNCS):
                with suppress(FileNotFoundError):  # a library has renamed its temporary file
                    for path in filter(Path.is_file, self._new.rglob("*")):
                        _sync(path)

        caller = threading.current_thread()
        sync = Background(sync_until_done)
        try:
            yield
        finally:
            done.set()
        sync.wait()

    def publish(self, obsolete: Sequence[str], force: bool) -> None:
        self.check(obsolete, force)
        self._settle()
        folder = Path(os.path.realpath(self._destination.parent))
        names: list[Path] = []
        for entry in sorted(self._new.iterdir()):
            # An existing folder may hold more than the model, so only our entries are replaced.
            merge = (folder / entry.name).is_dir()
            names += [p.relative_to(self._new) for p in (entry.iterdir() if merge else [entry])]
        with ExitStack() as cleanup:
            stale = [
                n for n in map(Path, obsolete) if n not in names and os.path.lexists(folder / n)
            ]
            departures = [(folder / name, self._old / name) for name in stale]
            arrivals = []
            for name in names:
                new, old, goal = self._route(folder, name, cleanup)
                arrivals.append((new, goal))
                # One rename replaces one file atomically.
                if goal.exists() and (stale or len(names) > 1 or not new.is_file()):
                    departures.append((goal, old))
            with _signals_deferred():
                # All that is old leaves before anything new arrives, so the two never mix.
                self._move(departures + arrivals)
                for parent in {goal.parent for _, goal in arrivals}:
                    with suppress(OSError):  # not every file system can sync a folder
                        _sync(parent)

    def _remove(self, root: Path) -> None:
        """Deletes a hidden folder of ours, unless it may hold the only copy of old data."""
        if not self.holds_old_data:
            shutil.rmtree(root, ignore_errors=True)

    def _route(self, folder: Path, name: Path, cleanup: ExitStack) -> tuple[Path, Path, Path]:
        """Where a new entry waits, where the old one goes, and where the new one ends up.

        We write through a link as `cp` does. Its target may be on another disk, which no rename
        reaches, so the entry first moves to a hidden folder there.
        """
        goal = Path(os.path.realpath(folder / name))
        if goal == folder / name:
            return self._new / name, self._old / name, goal
        with _signals_deferred():
            root = Path(tempfile.mkdtemp(prefix=_prefix(os.getpid()), dir=goal.parent))
            cleanup.callback(self._remove, root)
        new = root / "new" / goal.name
        new.parent.mkdir()
        shutil.move(self._new / name, new)
        for path in filter(Path.is_file, (new, *new.glob("**/*"))):
            with suppress(PermissionError):  # it has kept a read-only mode
                _sync(path)
        return new, root / "old" / goal.name, goal

    def _is_same_companion(self, path: Path) -> bool:
        """Two epochs of one MXNet model write the same symbol file, and that is no conflict."""
        new = self._new / path.name
        both = new != self.path and new.is_file() and path.is_file()
        return both and filecmp.cmp(new, path, shallow=False)

    def _settle(self) -> None:
        """Puts the data on the disk. What replaces a file gets that file's owner and mode."""
        folder, paths = self._destination.parent, sorted(self._new.rglob("*"))
        counterparts = {path: folder / path.relative_to(self._new) for path in paths}
        replaced = {path: old.stat() for path, old in counterparts.items() if old.exists()}
        # A new companion of a private file must not be more public than that.
        new_mode = stat.S_IMODE(self._new.stat().st_mode) & 0o666
        for old in replaced.values():
            new_mode &= old.st_mode | stat.S_IRUSR | stat.S_IWUSR
        for path in paths:
            if path.is_file():
                _sync(path)
            if path in replaced and path.is_dir() == stat.S_ISDIR(replaced[path].st_mode):
                _copy_permissions(replaced[path], path)
            elif path.is_file():
                with suppress(PermissionError):  # FAT and some shares have no modes
                    path.chmod(new_mode)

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
    """Removes all that was not published, and reports the disk's errors as the environment's."""
    root, staging = None, None
    try:
        with _signals_deferred():
            root = Path(tempfile.mkdtemp(prefix=_prefix(os.getpid()), dir=destination.parent))
        staging = Staging(root, destination)
        yield staging
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else str(error)
        if error.errno == errno.ENOENT and not destination.parent.is_dir():
            cause = f"the folder {destination.parent} does not exist"
        if root and staging and staging.holds_old_data:
            cause += f"; what it held before is in {root / 'old'}"
        raise EnvironmentFault(f"cannot write {destination}: {cause}") from error
    except MemoryError as error:
        raise EnvironmentFault(f"cannot write {destination}: out of memory") from error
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


def _copy_permissions(old: os.stat_result, path: Path) -> None:
    mode = stat.S_IMODE(old.st_mode) & 0o777
    if path.is_dir():
        mode |= stat.S_IRWXU  # or its entries could not be moved
    if hasattr(os, "chown"):
        with suppress(OSError):  # only root gives a file away
            os.chown(path, old.st_uid, -1)
        try:
            os.chown(path, -1, old.st_gid)
        except OSError:  # then the group's rights would go to another group
            mode &= ~stat.S_IRWXG
    with suppress(PermissionError):
        path.chmod(mode)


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
