"""The file is executed, so no text of a checkpoint may become code in it."""

import ast
import random

import numpy as np
import pytest
import torch

from cudnn_convert.frameworks.pytorch.write.syntax import identifier, literal
from tests.cases import assert_close
from tests.frameworks.pytorch.module.running import run_module, to_module

PIECES = [
    *(
        "'",
        '"',
        '"""',
        "\\",
        "\n",
        "\r",
        "\t",
        "#",
        " ",
        "{name}",
        "{",
        "}",
        "(",
        ")",
        ";",
        "=",
        "@",
    ),
    *("import os", "__import__('os').abort()", "__class__", "lambda", "None", "class", "self", "x"),
    *("forward", "training", "torch", "nn", "F", "load", "Model", "Tensor", "Path", "range", "_"),
    *("é", "名", "\u2028", "\u202e", "ﬁ", "\x1b", "0", "7", "-", "/", "a" * 70, "# coding: utf-7"),
]


def hostile(dice):
    return "".join(dice.choices(PIECES, k=dice.randint(1, 4)))


@pytest.mark.parametrize("seed", range(4))
def test_any_text_is_an_identifier_or_a_literal_that_gives_it_back(seed):
    dice = random.Random(seed)
    for text in (hostile(dice) + dice.choice(["", "\0", "\ud800"]) for _ in range(500)):
        name, quoted = identifier(text, "layer"), literal({text: [text]}).text
        assert isinstance(ast.parse(name, mode="eval").body, ast.Name)
        assert (name.isascii(), name.startswith("_"), quoted.isascii()) == (True, False, True)
        assert ast.literal_eval(quoted) == {text: [text]}


@pytest.mark.parametrize("seed", range(12))
def test_stacks_with_hostile_names_run(seed, tmp_path):
    dice = random.Random(seed)
    layers = {hostile(dice) + "." * index: torch.nn.GRU(3, 2) for index in range(4)}
    state = {f"{name}.{k}": t for name, gru in layers.items() for k, t in gru.state_dict().items()}
    torch.save(state, tmp_path / "source.pt")
    _, model = to_module(tmp_path / "source.pt", tmp_path)
    x = np.random.default_rng(0).standard_normal((5, 2, 3)).astype(np.float32)
    for found, gru in zip(run_module(model, *[x] * 4), layers.values(), strict=True):
        assert_close(found, gru(torch.from_numpy(x))[0].detach())
    tree = ast.parse((tmp_path / "model.py").read_text())
    called = {ast.unparse(n.func) for n in ast.walk(tree) if isinstance(n, ast.Call)}
    assert {
        name for name in called if not name.startswith(("self.", "model.", "super", "Path"))
    } == {*("nn.GRU", "Model", "load_file")}
