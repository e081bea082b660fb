"""What the user says about the source with --set, and the origin of every fact."""

from __future__ import annotations

import difflib
import math
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from cudnn_convert.errors import UsageError
from cudnn_convert.notes import Note, listed
from cudnn_convert.rnn.stack import GATES, Cell, Origin, Stack

T = TypeVar("T")


def _cell(text: str) -> str:
    cell = {"tanh": "rnn_tanh", "vanilla": "rnn_tanh", "relu": "rnn_relu"}.get(text, text)
    if cell not in GATES:
        raise ValueError
    return cell


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if int(text) < least:
            raise ValueError
        return int(text)

    return parse


def _boolean(text: str) -> bool:
    return bool(["false", "true", "0", "1", "no", "yes"].index(text) % 2)


def _number(text: str) -> float:
    if not math.isfinite(float(text)):
        raise ValueError
    return float(text)


def _word(text: str) -> str:
    if not text.isidentifier():
        raise ValueError
    return text


KEYS: dict[str, tuple[Callable[[str], Any], str]] = {
    "cell": (_cell, "one of " + ", ".join(GATES)),
    "input_size": (_at_least(1), "a positive integer"),
    "hidden_size": (_at_least(1), "a positive integer"),
    "num_layers": (_at_least(1), "a positive integer"),
    "bidirectional": (_boolean, "true or false"),
    "proj_size": (_at_least(0), "0 or a positive integer"),
    "forget_bias": (_number, "a number"),
    "activation": (_word, "a name such as tanh or relu"),
    "recurrent_activation": (_word, "a name such as sigmoid or hard_sigmoid"),
    "go_backwards": (_boolean, "true or false"),
    "skip_input_bias": (_boolean, "true or false"),
}


@dataclass(frozen=True)
class Setting:
    """One `[STACK:]KEY=VALUE`."""

    stack: str | None
    key: str
    value: Any

    @staticmethod
    def parse(text: str) -> Setting:
        # A stack's name may itself hold ":" and "=", so cut from the right.
        left, equals, value = text.rpartition("=")
        stack, colon, key = left.rpartition(":")
        if not equals:
            raise UsageError(f"--set takes [STACK:]KEY=VALUE, not {text!r}")
        key = key.strip()
        if key not in KEYS:
            near = "".join(f"; did you mean {k}?" for k in difflib.get_close_matches(key, KEYS, 1))
            raise UsageError(f"--set knows the keys {', '.join(KEYS)}, not {key!r}{near}")
        parse, expected = KEYS[key]
        try:
            return Setting(stack if colon else None, key, parse(value.strip().lower()))
        except ValueError:
            raise UsageError(f"--set {key} must be {expected}, not {value!r}") from None

    def __str__(self) -> str:
        """The flag, quoted so that it can be pasted into a shell."""
        prefix = "" if self.stack is None else f"{self.stack}:"
        return "--set " + shlex.quote(f"{prefix}{self.key}={str(self.value).lower()}")


def set_flags(stack: str | None, values: Mapping[str, Any]) -> str:
    return " ".join(str(Setting(stack, key, value)) for key, value in values.items())


def facts_of(stack: Stack) -> dict[str, Any]:
    """The stack's own answer to each --set key that it has one for."""
    own_activation = "relu" if stack.cell == "rnn_relu" else "tanh"
    return {
        **asdict(stack.shape),
        "activation": stack.variant.activation or own_activation,
        "recurrent_activation": stack.variant.recurrent_activation,
        "go_backwards": stack.go_backwards,
    }


class Facts:
    """The user's settings for one source, and the record of which of them a reader asked for."""

    def __init__(self, settings: Iterable[Setting] = (), architecture: Path | None = None) -> None:
        self.architecture = architecture
        """A Keras `to_json` file that describes a weights-only source."""
        self.notes: list[Note] = []
        self._settings: dict[tuple[str | None, str], Setting] = {}
        self._used: set[Setting] = set()
        self._stacks: dict[str, StackFacts] = {}
        for setting in settings:
            earlier = self._settings.setdefault((setting.stack, setting.key), setting)
            if earlier != setting:
                raise UsageError(f"{earlier} and {setting} contradict each other")

    def about(self, stack: str) -> StackFacts:
        """The facts of the stack that will be reported under this name."""
        return self._stacks.setdefault(stack, StackFacts(stack, self))

    def find(self, stack: str, key: str) -> Setting | None:
        """The setting that speaks of this fact, without counting it as used."""
        return self._settings.get((stack, key)) or self._settings.get((None, key))

    def names(self, stack: str) -> bool:
        """Whether any setting names this stack."""
        return any((stack, key) in self._settings for key in KEYS)

    def mark_used(self, setting: Setting) -> None:
        self._used.add(setting)

    def review(self, stacks: Iterable[Stack], other_names: Iterable[str] = ()) -> list[Note]:
        """After a read: refuses settings that contradict the file, and notes idle ones."""
        known = {s.name: facts_of(s) | self.about(s.name).values for s in stacks}
        names = [*known, *other_names]
        idle = (setting for setting in self._settings.values() if setting not in self._used)
        return [self._review(setting, known, names) for setting in idle]

    def _review(
        self, setting: Setting, known: Mapping[str, Mapping[str, Any]], names: list[str]
    ) -> Note:
        key = setting.key
        if setting.stack is not None and setting.stack not in names:
            message = f"{setting} names no stack; the source has {listed(names) or 'none'}"
            # A mistyped name must not let a default stand in for what the user meant to say.
            if any(facts.origins.get(key) == "assumed" for facts in self._stacks.values()):
                raise UsageError(message)
            return Note("unused", "", message)
        meant = [facts for name, facts in known.items() if setting.stack in (None, name)]
        stated = [facts[key] for facts in meant if key in facts]
        if setting.value in stated:
            return Note("caution", "", f"{setting} had no effect: the file says so itself")
        if stated and setting.stack is not None:
            raise UsageError(f"{setting} contradicts the file: {key} is {str(stated[0]).lower()}")
        return Note("unused", "", f"{setting} had no effect: no stack lacks that fact")


@dataclass
class StackFacts:
    """How a reader settles one stack's facts. Ask only for what the file does not state."""

    name: str
    source: Facts
    origins: dict[str, Origin] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)

    def stated(self, key: str, value: T) -> T:
        """Records a fact that `Stack` has no field for, so that --set can contradict it."""
        return self._settle(key, value, "stated")

    def given(self, key: str, accept: Callable[[Any], bool] = lambda _: True) -> Any:
        """The user's value, or None. One that `accept` rejects is left to `Facts.review`."""
        setting = self.source.find(self.name, key)
        if setting is None or not accept(setting.value):
            return None
        self.source.mark_used(setting)
        return self._settle(key, setting.value, "given")

    def assume(self, key: str, default: T, why: str) -> T:
        """The user's value, or else the framework's default with a warning."""
        value: T | None = self.given(key)
        return self._warn("assumed", key, default, why) if value is None else value

    def infer(self, key: str, value: T, evidence: str) -> T:
        """The user's value, or else what the evidence suggests with a warning."""
        given: T | None = self.given(key)
        return self._warn("inferred", key, value, evidence) if given is None else given

    def plain_cell(self, default: str, why: str) -> Cell:
        """rnn_tanh or rnn_relu for a cell of one gate, which no shape can tell apart."""
        cell = self.given("cell", lambda cell: cell.startswith("rnn"))
        if not cell and (name := self.given("activation", lambda name: name in ("tanh", "relu"))):
            cell = self._settle("cell", f"rnn_{name}", "given")
        other = Setting(self.name, "cell", "rnn_relu" if default == "rnn_tanh" else "rnn_tanh")
        cell = cell or self._warn("assumed", "cell", default, f"{why}; otherwise pass {other}")
        return "rnn_relu" if cell == "rnn_relu" else "rnn_tanh"

    def _warn(self, origin: Any, key: str, value: T, why: str) -> T:
        if self.origins.get(key) != origin:
            message = f"{origin} {key}={str(value).lower()}: {why}"
            self.source.notes.append(Note(origin, self.name, message))
        return self._settle(key, value, origin)

    def _settle(self, key: str, value: T, origin: Origin) -> T:
        self.origins[key], self.values[key] = origin, value
        return value
