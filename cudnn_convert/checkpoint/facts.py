"""Where each fact about a source comes from, and which facts are open.

A fact is open if the file cannot show it and --set does not give it. A reader or writer asks for
it here and goes on with a placeholder. `open_facts.py` then decides whether the job may succeed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from cudnn_convert.checkpoint.settings import KEYS, Setting, value_text
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.errors import UsageError
from cudnn_convert.rnn.stack import PLAIN_CELL, Cell, Origin, Stack

T = TypeVar("T")

ACTIVATIONS = ("tanh", "relu", "sigmoid", "linear", "elu", "selu", "softsign", "softplus")
"""The usual values of `activation`, which a recording is tried with."""


@dataclass(frozen=True)
class OpenFact:
    where: str
    """The stack or layer; empty for the whole file."""
    key: str
    choices: tuple[Any, ...]
    """The usual values. The first is the placeholder."""
    found_in: str
    """Where the user finds the value."""
    has_default: bool
    """Whether the first choice is the framework's default, which --assume-defaults takes."""

    def setting(self, value: object) -> Setting:
        return Setting(self.where or None, self.key, value)


def facts_of(stack: Stack) -> dict[str, Any]:
    """The stack's own answer to each --set key that it has one for."""
    gru_facts = {"reset_after": not stack.variant.reset_before} if stack.cell == "gru" else {}
    return {
        **asdict(stack.shape),
        "activation": stack.activation,
        "recurrent_activation": stack.variant.recurrent_activation,
        "go_backwards": stack.go_backwards,
        **gru_facts,
    }


class Facts:
    """The user's settings for one source, and the record of what was asked about it."""

    def __init__(
        self,
        settings: Iterable[Setting] = (),
        architecture: Path | None = None,
        assume_defaults: bool = False,
        evidence: Mapping[Setting, str] | None = None,
    ) -> None:
        """`evidence` holds further settings that were worked out, each with what shows it."""
        self.architecture = architecture
        """A Keras `to_json` file that describes a weights-only source."""
        self.assume_defaults = assume_defaults
        self.evidence = evidence or {}
        self._settings: dict[tuple[str | None, str], Setting] = {}
        self._used: set[Setting] = set(self.evidence)
        self._places: dict[str, StackFacts] = {}
        for setting in settings:
            earlier = self._settings.setdefault((setting.stack, setting.key), setting)
            if earlier != setting:
                raise UsageError(f"{earlier} and {setting} contradict each other")
        self._settings |= {(setting.stack, setting.key): setting for setting in self.evidence}

    def about(self, name: str) -> StackFacts:
        """The facts of the stack or layer that is reported under this name; "" is the file."""
        return self._places.setdefault(name, StackFacts(name, self))

    @property
    def open(self) -> list[OpenFact]:
        return [fact for place in self._places.values() for fact in place.open.values()]

    @property
    def notes(self) -> list[Note]:
        """What was assumed or inferred so far."""
        return [note for place in self._places.values() for note in place.notes()]

    def find(self, stack: str, key: str) -> Setting | None:
        """The setting that speaks of this fact, without counting it as used."""
        return self._settings.get((stack, key)) or self._settings.get((None, key))

    def names(self, stack: str) -> bool:
        """Whether any setting names this stack."""
        return any((stack, key) in self._settings for key in KEYS)

    def mark_used(self, setting: Setting) -> None:
        self._used.add(setting)

    def review(
        self, stacks: Iterable[Stack], other_names: Iterable[str] = (), *, final: bool = False
    ) -> list[Note]:
        """Refuses settings that contradict the file, and notes those that had no effect.

        A writer may still ask for a format's own keys, so only the `final` review covers them.
        """
        known = {stack.name: facts_of(stack) for stack in stacks}
        names = [*known, *other_names]
        for name, place in self._places.items():
            if place.values:
                known[name] = known.get(name, {}) | place.values
        idle = [s for s in self._settings.values() if s not in self._used]
        names = list(filter(None, dict.fromkeys([*names, *known])))
        return [self._review(s, known, names) for s in idle if final or s.key in KEYS]

    def _review(
        self, setting: Setting, known: Mapping[str, Mapping[str, Any]], names: list[str]
    ) -> Note:
        key = setting.key
        if setting.stack is not None and setting.stack not in names:
            message = f"{setting} names no stack; the source has {listed(names) or 'none'}"
            # A mistyped name must not let a default stand in for what the user meant to say.
            if any(p.origins.get(key) in ("assumed", "unknown") for p in self._places.values()):
                raise UsageError(message)
            return Note("unused", "", message)
        meant = [facts for name, facts in known.items() if setting.stack in (None, name)]
        stated = [facts[key] for facts in meant if key in facts]
        if any(_agrees(setting, value) for value in stated):
            return Note("caution", "", f"{setting} had no effect: the file says so itself")
        if stated and setting.stack is not None:
            raise UsageError(f"{setting} contradicts the file: {key} is {value_text(stated[0])}")
        return Note("unused", "", f"{setting} had no effect: no stack lacks that fact")


def _agrees(setting: Setting, value: object) -> bool:
    either_plain_cell = setting.value == PLAIN_CELL and value in ("rnn_tanh", "rnn_relu")
    return either_plain_cell or bool(setting.value == value)


@dataclass
class StackFacts:
    """The facts of one stack or layer. Ask only for what the file does not state."""

    name: str
    source: Facts
    origins: dict[str, Origin] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    open: dict[str, OpenFact] = field(default_factory=dict)
    """Those that the output may depend on."""
    _warnings: dict[str, Note] = field(default_factory=dict)
    _evidence: dict[str, str] = field(default_factory=dict)

    def stated(self, key: str, value: T) -> T:
        """Records a fact that `Stack` has no field for, so that --set can contradict it."""
        return self._record(key, value, "stated")

    def shown(self, key: str, value: T, evidence: str) -> T:
        """Records a fact that the weights lack, but that a file with them shows for certain."""
        self._evidence[key] = evidence
        return self._record(key, value, "inferred")

    def given(self, key: str, accept: Callable[[Any], bool] = lambda _: True) -> Any:
        """The user's value, or None. One that `accept` rejects is left to `Facts.review`."""
        setting = self.source.find(self.name, key)
        if setting is None or not accept(setting.value):
            return None
        self.source.mark_used(setting)
        if evidence := self.source.evidence.get(setting):
            return self.shown(key, setting.value, evidence)
        return self._record(key, setting.value, "given")

    def ask(self, key: str, choices: Sequence[T], found_in: str, *, has_default: bool = True) -> T:
        """The user's value. Without one the fact is open, and the first choice stands in for it.

        `found_in` completes "Look for ...", as in "the forget_bias argument of the cell".
        """
        value: T | None = self.given(key)
        if value is not None:
            return value
        return self._leave_open(key, choices, found_in, has_default)

    def plain_cell(self, default: Cell, found_in: str, *, has_default: bool = True) -> Cell:
        """For a cell of one gate that can only be tanh or ReLU. Its weights are the same."""
        self.given("cell", lambda cell: cell == PLAIN_CELL)
        cell: Cell | None = self.given("cell", lambda cell: cell in ("rnn_tanh", "rnn_relu"))
        if not cell and (name := self.given("activation", lambda name: name in ("tanh", "relu"))):
            cell = "rnn_relu" if name == "relu" else "rnn_tanh"
            self._record("cell", cell, self.origins["activation"])
        other: Cell = "rnn_relu" if default == "rnn_tanh" else "rnn_tanh"
        return cell or self._leave_open("cell", (default, other), found_in, has_default)

    def plain_activation(self, default: str, found_in: str) -> str:
        """For a cell of one gate that takes any activation. `--set cell=` answers too."""
        if cell := self.given("cell", lambda cell: cell in ("rnn_tanh", "rnn_relu")):
            name = "relu" if cell == "rnn_relu" else "tanh"
            return self._record("activation", name, self.origins["cell"])
        return self.ask("activation", list(dict.fromkeys([default, *ACTIVATIONS])), found_in)

    def dismiss(self, *keys: str) -> None:
        """Says that the output is the same for every value of these facts, or of all if none."""
        for key in keys or list(self.open):
            self.open.pop(key, None)

    def unknown(self, key: str) -> None:
        """Records a fact that nothing shows, and that no output depends on."""
        self.origins[key] = "unknown"

    def assumed(self, key: str, default: T, found_in: str) -> T:
        """Records what --assume-defaults decided. This is the only source of `assumed` notes."""
        message = f"assumed {key}={value_text(default)}, the default. To be sure, check {found_in}"
        self._warnings[key] = Note("assumed", self.name, message)
        return self._record(key, default, "assumed")

    def solved(self, values: Mapping[str, Any], message: str) -> None:
        """Records facts that were worked out from sizes, with one warning for all of them."""
        self._warnings[" ".join(values)] = Note("inferred", self.name, message)
        for key, value in values.items():
            self._record(key, value, "inferred")

    def notes(self) -> list[Note]:
        by_evidence: dict[str, list[str]] = {}
        for key, evidence in self._evidence.items():
            by_evidence.setdefault(evidence, []).append(f"{key}={value_text(self.values[key])}")
        certain = [
            Note("inferred", self.name, f"{' '.join(values)}, from {evidence}", certain=True)
            for evidence, values in by_evidence.items()
        ]
        return [*self._warnings.values(), *certain]

    def _leave_open(self, key: str, choices: Sequence[T], found_in: str, has_default: bool) -> T:
        if has_default and self.source.assume_defaults:
            return self.assumed(key, choices[0], found_in)
        self.open[key] = OpenFact(self.name, key, tuple(choices), found_in, has_default)
        return self._record(key, choices[0], "unknown")

    def _record(self, key: str, value: T, origin: Origin) -> T:
        self.origins[key], self.values[key] = origin, value
        return value
