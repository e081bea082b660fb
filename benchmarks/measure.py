"""Times whole processes, and samples their private memory (Linux only)."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

CUDNN_CONVERT = str(Path(sys.executable).with_name("cudnn-convert"))

# An installed package has its bytecode, as the peers do. A checkout gets it in the first run.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

Command = Sequence[object]


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float
    """The peak of anonymous resident memory, summed over the process and its children."""

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.megabytes:.0f} MB"


def measure(command: Command) -> Cost:
    with tempfile.TemporaryFile() as log:
        started, peak = time.perf_counter(), 0
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        while process.poll() is None:
            peak = max(peak, _private_kilobytes(process.pid))
            time.sleep(0.003)
        seconds = time.perf_counter() - started
        if process.returncode:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read().decode(errors='replace')}")
    return Cost(seconds, peak * 1024 / 1e6)


def side_by_side(commands: Sequence[Command], runs: int, output: Path | None = None) -> list[Cost]:
    """Each command's median over interleaved runs, after one that warms the caches.

    `output` is removed before each run, outside the timing.
    """
    rounds = []
    for _ in range(runs + 1):
        costs = []
        for command in commands:
            if output:
                output.unlink(missing_ok=True)
                subprocess.run(["sync"], check=True)
            costs.append(measure(command))
        rounds.append(costs)
    return [
        Cost(statistics.median(c.seconds for c in own), statistics.median(c.megabytes for c in own))
        for own in zip(*rounds[1:], strict=True)
    ]


def _private_kilobytes(pid: int) -> int:
    with suppress(OSError, IndexError):  # the process may end at any moment
        own = Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return int(own) + sum(_private_kilobytes(int(child)) for child in children)
    return 0
