import errno
import itertools
import os
import signal
import threading
import time

import pytest

from cudnn_convert import EnvironmentFault, UsageError
from cudnn_convert.containers.publish import staged

OLD = {"model": "old", "model.meta": "old", "notes": "mine"}
NEW = {"model": "new", "model.index": "new"}


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}


def publish(folder, files, obsolete=(), force=True):
    with staged(folder / "model") as staging:
        fill(staging.path.parent, files)
        staging.publish(obsolete, force)


def at_rename(monkeypatch, number, action):
    rename, count = os.replace, itertools.count()

    def interfering(*paths):
        if next(count) == number:
            action()
        rename(*paths)

    monkeypatch.setattr(os, "replace", interfering)


def test_companions_arrive_and_stale_ones_go(tmp_path):
    fill(tmp_path, OLD)
    publish(tmp_path, NEW, ["model.meta"])
    assert contents(tmp_path) == NEW | {"notes": "mine"}


@pytest.mark.parametrize("existing", ["model", "model.index", "model.meta"])
def test_nothing_is_replaced_or_removed_without_force(tmp_path, existing):
    fill(tmp_path, {existing: "old"})
    with pytest.raises(UsageError, match="--force"):
        publish(tmp_path, NEW, ["model.meta"], force=False)
    assert contents(tmp_path) == {existing: "old"}


def test_an_identical_companion_is_no_conflict(tmp_path):
    fill(tmp_path, {"model.index": "new"})
    publish(tmp_path, NEW, force=False)
    assert contents(tmp_path) == NEW


def test_a_folder_keeps_what_is_not_part_of_the_model(tmp_path):
    fill(tmp_path, {"model/graph": "old", "model/variables/shard-2": "old", "model/notes": "mine"})
    new = {"model/graph": "new", "model/variables/shard-1": "new"}
    publish(tmp_path, new)
    assert contents(tmp_path) == new | {"model/notes": "mine"}


def test_a_file_never_replaces_a_folder(tmp_path):
    fill(tmp_path, {"model/notes": "mine"})
    with pytest.raises(UsageError, match="is a folder"):
        publish(tmp_path, NEW)
    assert contents(tmp_path) == {"model/notes": "mine"}


@pytest.mark.parametrize("number", range(4))
def test_a_failed_rename_is_rolled_back(tmp_path, monkeypatch, number):
    def fail():
        raise OSError(28, "No space left on device")

    fill(tmp_path, OLD)
    at_rename(monkeypatch, number, fail)
    with pytest.raises(EnvironmentFault, match="No space left"):
        publish(tmp_path, NEW, ["model.meta"])
    assert contents(tmp_path) == OLD


@pytest.mark.parametrize("number", range(4))
def test_ctrl_c_waits_for_the_renames(tmp_path, monkeypatch, number):
    fill(tmp_path, OLD)
    at_rename(monkeypatch, number, lambda: signal.raise_signal(signal.SIGINT))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            publish(tmp_path, NEW, ["model.meta"])
    finally:
        signal.signal(signal.SIGINT, before)
    assert contents(tmp_path) == NEW | {"notes": "mine"}


@pytest.mark.parametrize("number", range(4))
def test_at_no_moment_is_old_data_lost_or_mixed_with_new(tmp_path, monkeypatch, number):
    fill(tmp_path, OLD)
    seen = {}
    at_rename(monkeypatch, number, lambda: seen.update(contents(tmp_path)))
    publish(tmp_path, NEW, ["model.meta"])
    assert list(seen.values()).count("old") == 2
    assert len({text for name, text in seen.items() if name.startswith("model")}) <= 1


def test_the_output_gets_ordinary_permissions(tmp_path):
    with staged(tmp_path / "model") as staging:
        staging.path.touch(0o600)
        staging.publish((), False)
    (tmp_path / "ordinary").touch()
    assert (tmp_path / "model").stat().st_mode == (tmp_path / "ordinary").stat().st_mode


def test_what_is_replaced_keeps_its_mode_and_new_companions_are_as_private(tmp_path):
    fill(tmp_path, OLD)
    (tmp_path / "model").chmod(0o600)
    publish(tmp_path, NEW)
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in NEW] == [0o600, 0o600]


def test_a_replaced_folder_keeps_its_modes(tmp_path):
    fill(tmp_path, {"model/variables/data": "old"})
    (tmp_path / "model/variables").chmod(0o700)
    (tmp_path / "model/variables/data").chmod(0o640)
    publish(tmp_path, {"model/variables/data": "new"})
    assert (tmp_path / "model/variables").stat().st_mode & 0o777 == 0o700
    assert (tmp_path / "model/variables/data").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("new", [{"model": "new"}, NEW])
def test_a_link_is_written_through(tmp_path, new):
    fill(tmp_path, {"store/v1": "old", "links/notes": "mine"})
    (tmp_path / "store/v1").chmod(0o640)
    (tmp_path / "links/model").symlink_to("../store/v1")
    publish(tmp_path / "links", new)
    assert (tmp_path / "links/model").is_symlink()
    assert contents(tmp_path / "links") == new | {"notes": "mine"}
    assert os.listdir(tmp_path / "store") == ["v1"]
    assert (tmp_path / "store/v1").stat().st_mode & 0o777 == 0o640


def test_a_link_to_nothing_is_refused(tmp_path):
    (tmp_path / "model").symlink_to("gone")
    with pytest.raises(UsageError, match="link to a missing file"):
        publish(tmp_path, NEW)


@pytest.mark.parametrize("has_threads", [True, False])
def test_an_error_of_the_early_sync_stops_the_job(tmp_path, monkeypatch, has_threads):
    errors = [OSError(errno.EIO, "")]

    def fail_once(descriptor):
        if errors:
            raise errors.pop()

    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(os, "fsync", fail_once)
    if not has_threads:
        monkeypatch.setattr(threading.Thread, "start", refuse)
    with (
        pytest.raises(EnvironmentFault, match=os.strerror(errno.EIO)),
        staged(tmp_path / "model") as staging,
    ):
        with staging.syncing():
            staging.path.write_text("new")
            while has_threads and errors:
                time.sleep(0.01)
        staging.publish([], force=False)
    assert not list(tmp_path.iterdir())
