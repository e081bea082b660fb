"""The commands in the README and the examples work, and the manual covers the command."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest
import yaml

from cudnn_convert.frameworks import FORMATS
from cudnn_convert_cli.main import command

ROOT = Path(__file__).parent.parent
EXAMPLES = sorted(ROOT.glob("examples/**/README.md"))
PAGES = [ROOT / "README.md", *EXAMPLES, *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.fixture
def shell(tmp_path):
    """Runs a script in a stand-in for the repository's root."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    def run(script):
        words = ["bash", "-euo", "pipefail", "-c", script]
        env = os.environ | {"PATH": path}
        return subprocess.run(words, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run


def test_the_readme_works_and_shows_the_real_report(shell):
    install, _tests, *others = blocks(ROOT / "README.md", "sh")
    first = shell(install.rpartition("&& .venv/bin/")[2])
    assert first.stdout == blocks(ROOT / "README.md", "text")[0], first.stderr
    scripts = [f"python - <<'END'\n{code}END\n" for code in blocks(ROOT / "README.md", "python")]
    done = shell("".join(others + scripts))
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "page", sorted(ROOT.glob("examples/*/README.md")), ids=lambda p: p.parent.name
)
def test_an_examples_commands_work(shell, page):
    if page.parent.name == "core-ml" and not importlib.util.find_spec("coremltools"):
        pytest.skip("coremltools is not installed")
    done = shell("".join(blocks(page, "sh")))
    assert done.returncode == 0, done.stderr
    assert done.stdout


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/tasks/*.md")), ids=lambda p: p.stem)
def test_a_tasks_commands_work(shell, page):
    scripts = [f"python - <<'END'\n{code}END\n" for code in blocks(page, "python")]
    done = shell("".join(blocks(page, "sh") + scripts))
    assert done.returncode == 0, done.stderr
    assert done.stdout


def action_step(workflow):
    """The script of the action's last step, with the inputs that a workflow gives it."""
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    (job,) = yaml.safe_load((ROOT / "examples/github-actions" / workflow).read_text())[
        "jobs"
    ].values()
    (given,) = (step["with"] for step in job["steps"] if "cudnn-convert" in step.get("uses", ""))
    inputs = {name: about.get("default") for name, about in action["inputs"].items()} | given
    assert inputs.keys() == action["inputs"].keys()
    step = action["runs"]["steps"][-1]
    values = {name: inputs[re.search(r"inputs.(\S+)", at)[1]] for name, at in step["env"].items()}
    return "".join(f"{name}={shlex.quote(value)}\n" for name, value in values.items()) + step["run"]


def test_the_workflows_work(shell, tmp_path):
    (tmp_path / "cudnn-convert").symlink_to(sys.prefix)
    gate, convert = (
        f"RUNNER_TEMP=.\n{action_step(name)}"
        for name in ("gate-on-cudnn.yml", "convert-release.yml")
    )
    assert shell(f"mkdir models; cp examples/cudnn-lstm.h5 models; {gate}").returncode == 1
    done = shell(f"{convert}rm -r models; mv cpu models; test -f models/cudnn-lstm.keras; {gate}")
    assert done.returncode == 0, done.stderr


def test_the_reference_names_every_flag_and_format():
    manual = "".join(
        (ROOT / "docs" / name).read_text("utf-8") for name in ("command.md", "verify.md")
    )
    options = [
        p for c in command.commands.values() for p in c.params if isinstance(p, click.Option)
    ]
    due = {f"`{option.opts[0]}" for option in options} | {f"`{name}`" for name in FORMATS}
    assert {name for name in due if name not in manual} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#\s]+)[^)]*\)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
