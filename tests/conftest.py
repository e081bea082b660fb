import json
import os
import subprocess
import sys

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


def pytest_runtest_setup(item):
    for mark in item.iter_markers("old_framework"):
        if mark.args[0] not in os.environ:
            pytest.skip(f"{mark.args[0]} is not set; .ci/old-frameworks runs this test")


@pytest.fixture
def command():
    """Runs the command in a process of its own; with --json, `.report` is its last object."""

    def run(*arguments, expect=0, **options):
        # Under a limit on file size, Python would cache cut-off bytecode for every later test.
        python = [sys.executable, "-B"] if "preexec_fn" in options else [sys.executable]
        words = [*python, "-m", "cudnn_convert_cli", *map(str, arguments)]
        done = subprocess.run(words, capture_output=True, **{"text": True, **options})
        assert done.returncode == expect, done.stderr
        if "--json" in words:
            done.report = json.loads(done.stdout.splitlines()[-1])
        return done

    return run
