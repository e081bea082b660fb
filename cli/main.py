"""The entry point, and what becomes of errors that no command handled."""

from __future__ import annotations

import gc
import importlib
import os
import signal
import sys
from collections import UserDict
from typing import Any, NoReturn

import click

from cudnn_convert import __version__
from cudnn_convert.errors import UsageError

from .jobs import Stopped, failure, stop_on_signals
from .terminal import Terminal, reserve_standard_output, tolerate_closed_standard_error

_EXAMPLES = """\b
Examples:
  cudnn-convert inspect model.h5                    what is in it, and what to run next
  cudnn-convert convert model.h5 model.keras        the same model, for a CPU
  cudnn-convert convert model.h5 model.safetensors  its weights, for torch.nn
  cudnn-convert convert model.t7 model.onnx         the whole model, for onnxruntime
  cudnn-convert verify model.h5 port.pt             do they compute the same?

\b
Shell completion (likewise zsh and fish):
  eval "$(_CUDNN_CONVERT_COMPLETE=bash_source cudnn-convert)"
"""


class _Commands(UserDict[str, Any]):
    """Each command is in the module of its name, which is imported only when it is needed."""

    def __getitem__(self, name: str) -> Any:
        return getattr(importlib.import_module(self.data[name], __package__), name)


@click.group(
    epilog=_EXAMPLES,
    commands=_Commands({name: f".{name}" for name in ("convert", "inspect", "verify", "formats")}),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, message="cudnn-convert %(version)s")
def command() -> None:
    """Make recurrent networks that were trained with cuDNN run on a CPU or in another framework."""
    reserve_standard_output()
    gc.freeze()  # spares a worker copying the modules' pages


def main() -> NoReturn:
    try:
        stop_on_signals()
        tolerate_closed_standard_error()
        # All is flushed and removed by now, and tearing down NumPy is a tenth of a small job.
        os._exit(_run())
    except Stopped as stop:
        # Temporary files are gone by now. Dying of the signal tells a calling shell to stop too.
        signal.signal(stop.signal, signal.SIG_DFL)
        os.kill(os.getpid(), stop.signal)
        sys.exit(128 + stop.signal)


def _run() -> int:
    terminal = Terminal(as_json="--json" in sys.argv[1:])
    try:
        return int(command.main(prog_name="cudnn-convert", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        if terminal.as_json:
            terminal.print_json(failure("", UsageError(error.format_message())).to_json())
        return UsageError.exit_code
    except Exception as error:
        report = failure("", error)
        terminal.show(report)
        return report.exit_code
