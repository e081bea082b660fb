import json
import os
import pty
import resource
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load, save_file

from cudnn_convert.frameworks import FORMATS
from tests.cases import assert_recorded_outputs, case

RAW = case("raw/bigru_2layer")


def with_hook(hook, *arguments):
    """The command, with a line of Python run just before the output is read back."""
    script = (
        "import os, signal, time\n"
        "from cudnn_convert.jobs import convert as pipeline\n"
        "from cudnn_convert_cli.main import main\n"
        "check = pipeline._check\n"
        f"def hooked(*arguments):\n    {hook}\n    check(*arguments)\n"
        "pipeline._check = hooked\n"
        "main()"
    )
    return [sys.executable, "-c", script, *map(str, arguments)]


def test_json_report_follows_the_contract(command, tmp_path):
    out = tmp_path / "выход 1.SAFETENSORS"
    report = command("convert", RAW.entry, out, *RAW.flags, "--json").report
    assert (report["schema"], report["ok"], report["error"]) == (1, True, None)
    assert (report["source"]["format"], report["target"]["format"]) == ("raw", "safetensors")
    assert (report["target"]["path"], report["checked"]) == (str(out), ["parameters"])
    described = {"name": "weights", "target_name": "weights", "layout": "cudnn", "proj_size": 0}
    assert report["stacks"][0].items() >= (RAW.facts | described | {"go_backwards": False}).items()
    assert_recorded_outputs(RAW, out, tmp_path, {})


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ([RAW.entry, "out.npz", "--no-such-flag"], 2),
        ([RAW.entry, "out.npz", "--set", "cell=cat"], 2),
        ([RAW.entry], 2),
        ([RAW.entry, "-"], 2),
        ([RAW.entry, "taken", *RAW.flags], 2),
        ([RAW.entry, os.devnull, "--force", *RAW.flags], 2),
        (["missing", "out.npz"], 3),
        ([RAW.entry, "out.npz"], 4),
        ([RAW.entry, "missing/out.npz", *RAW.flags], 5),
    ],
)
def test_failures_have_their_exit_code_and_a_json_report(command, tmp_path, arguments, code):
    (tmp_path / "taken").write_text("old")
    done = command("convert", *arguments, "--json", expect=code, cwd=tmp_path)
    assert done.report["ok"] is False
    assert done.report["error"]["message"].split("\n")[0] in done.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"taken": "old"}


def test_quiet_keeps_the_warnings(command, tmp_path):
    source = case("pytorch/zip_no_bias_relu_bf16").entry
    done = command("convert", source, tmp_path / "out.safetensors", "--quiet", "--assume-defaults")
    assert done.stdout == ""
    assert done.stderr.startswith("warning: rnn: assumed cell=rnn_tanh")


def test_a_pipe_carries_only_the_file(command):
    data = RAW.entry.read_bytes()
    flags = ["--to", "safetensors", "--rename", "stdin=rnn", *RAW.flags]
    done = command("convert", "-", "-", *flags, input=data, text=False)
    assert np.array_equal(load(done.stdout)["rnn.weight_ih_l0"].ravel(), np.load(RAW.entry)[:231])
    assert b"nn.GRU(11, 7" in done.stderr


def test_the_destination_may_be_the_source(command, tmp_path):
    path = tmp_path / "model"
    path.write_bytes(RAW.entry.read_bytes())
    command("convert", path, path, "--to", "npz", "--force", *RAW.flags)
    assert_recorded_outputs(RAW, path, tmp_path, {})


def test_names_from_a_file_cannot_steer_the_terminal(command, tmp_path):
    name = "\x1b[2J\u202e[red]\n::error::x"
    weights = {f"{name}.weight_{side}_l0": np.ones((2, 2)) for side in ("ih", "hh")}
    save_file(weights, tmp_path / "in")
    for flags, code in (([], 0), (["--to=onnx"], 4)):
        done = command("convert", tmp_path / "in", tmp_path / f"{code}.npz", *flags, expect=code)
        text = done.stdout + done.stderr
        assert r"\x1b[2J\u202e[red]" in text
        assert not any(line.lstrip().startswith("::") for line in text.splitlines())


@pytest.mark.parametrize(
    "target", [name for name, f in FORMATS.items() if f.is_written and name != "crosstalk"]
)
def test_a_full_disk_leaves_the_old_file(command, tmp_path, target):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))

    recorded, out = case("raw/bilstm_3layer"), tmp_path / f"out{FORMATS[target].extension}"
    out.write_text("old")
    flags = ["--to", target, "--force", *recorded.flags]
    done = command("convert", recorded.entry, out, *flags, expect=5, preexec_fn=limit_file_size)
    assert "cannot write" in done.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {out.name: "old"}


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a single job has no worker")
@pytest.mark.parametrize(
    ("hook", "code"),
    [
        ("os.kill(os.getppid(), signal.SIGTERM); time.sleep(60)", -signal.SIGTERM),
        ("os.killpg(0, signal.SIGINT); time.sleep(60)", -signal.SIGINT),
        ("os.kill(os.getppid(), signal.SIGKILL); time.sleep(0.5)", -signal.SIGKILL),
        ("os.kill(os.getpid(), signal.SIGKILL)", 5),
        ("os.kill(os.getpid(), signal.SIGSEGV)", 3),
        ("1 / 0", 70),
    ],
)
def test_an_interrupted_job_leaves_the_old_file(tmp_path, hook, code):
    out = tmp_path / "out.npz"
    out.write_text("old")
    done = subprocess.run(
        with_hook(hook, "convert", RAW.entry, out, "--force", *RAW.flags),
        capture_output=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert done.returncode == code
    assert b"Traceback" not in done.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out.npz": "old"}


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_a_bar_on_long_work(tmp_path, no_color):
    screen, device = pty.openpty()
    subprocess.run(
        with_hook("time.sleep(1.6)", "convert", RAW.entry, tmp_path / "out.npz", *RAW.flags),
        stdout=subprocess.DEVNULL,
        stderr=device,
        env={"TERM": "xterm", "NO_COLOR": no_color, "LANG": "C.UTF-8"},
        check=True,
    )
    shown = os.read(screen, 1 << 16).decode()
    assert "━" in shown
    assert "checking" in shown
    assert ("\x1b[9" in shown or "\x1b[3" in shown) != bool(no_color)


def test_formats_version_help_and_completion(command):
    assert len(json.loads(command("formats", "--json").stdout)["formats"]) == len(FORMATS)
    assert command("--version").stdout.startswith("cudnn-convert 0.")
    assert "Examples:" in command("convert", "--help").stdout
    words = {"COMP_WORDS": "cudnn-convert convert --to saf", "COMP_CWORD": "3"}
    done = command(env={**os.environ, **words, "_CUDNN_CONVERT_COMPLETE": "bash_complete"})
    assert done.stdout.split() == ["plain,safetensors"]
