"""What the user says about the source with --set: the keys, their values and the flag's text."""

from __future__ import annotations

import math
import shlex
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from cudnn_convert.core.record import record
from cudnn_convert.errors import UsageError
from cudnn_convert.rnn.stack import BIAS_MODES, GATES, PLAIN_CELL

_ACTIVATIONS = (
    *("tanh", "relu", "sigmoid", "hard_sigmoid", "linear", "softsign", "softplus", "elu", "selu"),
    *("celu", "exponential", "gelu", "hard_shrink", "hard_silu", "hard_swish", "hard_tanh"),
    *("leaky_relu", "log_sigmoid", "log_softmax", "mish", "relu6", "silu", "soft_shrink"),
    *("softmax", "sparse_plus", "sparse_sigmoid", "sparsemax", "squareplus", "swish"),
    "tanh_shrink",
)
"""By their names in Keras."""


@record
class Key:
    """The values that one --set key takes."""

    parse: Callable[[str], Any]
    """Gets the text in lower case, and raises `ValueError` or `KeyError` for a wrong one."""
    expected: str


def one_of(words: Iterable[str], **aliases: str) -> Key:
    meanings = {word: word for word in words}
    return Key((meanings | aliases).__getitem__, "one of " + ", ".join(meanings))


def at_least(least: int) -> Key:
    def parse(text: str) -> int:
        if int(text) < least:
            raise ValueError
        return int(text)

    return Key(parse, "a positive integer" if least == 1 else f"an integer from {least}")


def _finite(text: str) -> float:
    if not math.isfinite(float(text)):
        raise ValueError
    return float(text)


_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
BOOLEAN = Key(_TRUTH.__getitem__, "true or false")
NUMBER = Key(_finite, "a number")

KEYS: dict[str, Key] = {
    "cell": one_of([*GATES, PLAIN_CELL], tanh="rnn_tanh", vanilla="rnn_tanh", relu="rnn_relu"),
    "input_size": at_least(1),
    "hidden_size": at_least(1),
    "num_layers": at_least(1),
    "bidirectional": BOOLEAN,
    "proj_size": at_least(0),
    "biases": one_of(BIAS_MODES),
    "skip_input": BOOLEAN,
    "skip_input_bias": BOOLEAN,
    "forget_bias": NUMBER,
    "activation": one_of(_ACTIVATIONS),
    "recurrent_activation": one_of(_ACTIVATIONS),
    "reset_after": BOOLEAN,
    "go_backwards": BOOLEAN,
    "standard_cell": BOOLEAN,
}
"""The facts of a stack in any format. A format declares further keys of its own."""
LAYER_KEY = {"layer": one_of(["embedding", "linear"])}
"""For the formats that store a Linear's matrix unlike an embedding's."""


class Setting(NamedTuple):
    """One `[STACK:]KEY=VALUE`."""

    stack: str | None
    key: str
    value: Any

    @staticmethod
    def parse(text: str, keys: Mapping[str, Key] = KEYS) -> Setting:
        # A stack's name may itself hold ":" and "=", so cut from the right.
        left, equals, value = text.rpartition("=")
        stack, colon, key = left.rpartition(":")
        if not equals:
            raise UsageError(f"--set takes [STACK:]KEY=VALUE, not {text!r}")
        key = key.strip().lower()
        if key not in keys:
            import difflib

            near = "".join(f"; did you mean {k}?" for k in difflib.get_close_matches(key, keys, 1))
            raise UsageError(f"--set knows the keys {', '.join(keys)}, not {key!r}{near}")
        try:
            return Setting(stack if colon else None, key, keys[key].parse(value.strip().lower()))
        except (ValueError, KeyError):
            raise UsageError(f"--set {key} must be {keys[key].expected}, not {value!r}") from None

    def __str__(self) -> str:
        """The flag, quoted so that it can be pasted into a shell."""
        prefix = "" if self.stack is None else f"{self.stack}:"
        return "--set " + shlex.quote(f"{prefix}{self.key}={value_text(self.value)}")


def value_text(value: object) -> str:
    """As --set takes it."""
    return str(value).lower()


def set_flags(stack: str | None, values: Mapping[str, Any]) -> str:
    return " ".join(str(Setting(stack, key, value)) for key, value in values.items())
