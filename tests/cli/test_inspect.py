import json

from tests.cases import case

GPU, CPU = case("keras/cudnn_lstm_model"), case("onnx/lstm_bi_2")


def test_a_gate_fails_and_still_shows_everything(command):
    done = command("inspect", GPU.entry, "--fail-on-cudnn", "--check-values", expect=1)
    for text in (
        "keras-h5",
        "stated by the file: cell",
        "values: all finite",
        "next: cudnn-convert",
    ):
        assert text in done.stdout
    assert f"keeps it off a CPU: {GPU.stacks[0]['name']}" in done.stdout
    assert "needs cuDNN" in done.stderr


def test_several_sources_give_a_line_each_and_the_highest_code(command, tmp_path):
    done = command("inspect", CPU.entry, tmp_path / "none", GPU.entry, "--json", expect=3)
    reports = [json.loads(line) for line in done.stdout.splitlines()]
    assert [report["needs_cudnn"] for report in reports] == [False, None, True]


def test_a_buffer_shows_its_candidates_and_quiet_keeps_warnings(command):
    raw = case("raw/lstm_1layer").entry
    assert (
        "--set cell=lstm --set input_size=5 --set hidden_size=7" in command("inspect", raw).stdout
    )
    done = command("inspect", raw, "--set", "input_size=5", "--assume-defaults", "--quiet")
    assert (done.stdout, "inferred cell=lstm" in done.stderr) == ("", True)


def test_standard_input_stays_a_dash_in_the_next_command(command):
    with GPU.entry.open("rb") as file:
        report = command("inspect", "-", "--json", stdin=file).report
    assert report["next_command"].startswith("cudnn-convert convert - ")
