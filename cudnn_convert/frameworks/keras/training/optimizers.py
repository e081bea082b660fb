"""Keras's optimizers: their settings in each generation, and the slots that each keeps."""

from __future__ import annotations

import math
import re
from typing import Any

from cudnn_convert.core.record import record

_SLOTS = {
    "SGD": "momentum",
    "RMSprop": "v",
    "Adagrad": "v",
    "Adadelta": "v delta",
    "Adamax": "m norm",
    "Lion": "m",
    **dict.fromkeys(("Adam", "AdamW", "Nadam", "Lamb"), "m v"),
}
_OWN_SETTINGS = re.compile(
    r"name|learning_rate|beta_[12]|epsilon|amsgrad|momentum|nesterov|rho|centered"
    r"|initial_accumulator_value|clipnorm|clipvalue|global_clipnorm"
)
_WITHOUT_EFFECT = ("jit_compile", "is_legacy_optimizer", "ema_momentum", "ema_overwrite_frequency")
_COMMON_RATES = {"SGD": 0.01, "RMSprop": 0.001, "Adam": 0.001}
"""The default learning rates that every Keras shares."""
_SCHEDULES = re.compile(
    r"(Exponential|PiecewiseConstant|Polynomial|InverseTime|Cosine)Decay(Restarts)?"
)


class NotKept(Exception):
    """Says why a setting or the optimizer's state cannot go into the output."""


@record
class Optimizer:
    class_name: str
    config: dict[str, Any]
    major: int
    clips_globally: bool
    """Keras before it joined TensorFlow took `clipnorm` as the norm of all gradients."""

    @staticmethod
    def of(entry: Any, major: int, clips_globally: bool) -> Optimizer:
        name = entry.get("class_name") if isinstance(entry, dict) else entry
        module = (entry.get("module") if isinstance(entry, dict) else None) or "keras"
        known = {key.lower(): key for key in _SLOTS}.get(str(name).removeprefix("Custom>").lower())
        is_own = re.match(r"(tf_)?keras($|\.)", module)
        if not is_own or not isinstance(entry, dict) or not (known or major == 3):
            raise NotKept(f"the optimizer {name} is not known to load in the output's Keras")
        return Optimizer(known or str(name), dict(entry["config"]), major, clips_globally)

    @property
    def is_legacy(self) -> bool:
        """Until TensorFlow 2.11, an optimizer listed one slot of all weights, and then the next."""
        return self.major == 2 and self.config.get("is_legacy_optimizer", True)

    def slot_groups(self) -> list[list[str]]:
        """Later optimizers list the slots of one group together, weight by weight."""
        config = self.config
        if self.class_name not in _SLOTS or config.get("use_ema"):
            raise NotKept(f"the variables of this {self.class_name} are not known")
        groups = [_SLOTS[self.class_name].split()]
        if self.class_name == "SGD" and not config.get("momentum"):
            return []
        if self.class_name == "RMSprop" and config.get("momentum"):
            groups.append(["momentum"])
        optional = {"amsgrad": "vhat", "centered": "mean"}
        return groups + [[slot] for key, slot in optional.items() if config.get(key)]

    def for_keras_3(self) -> dict[str, Any]:
        config = dict(self.config)
        if self.major == 2:
            config = self._settings(also=("decay", "weight_decay", "schedule_decay"))
            config.pop("schedule_decay", None)
            if self.clips_globally and "clipnorm" in config:
                config["global_clipnorm"] = config.pop("clipnorm")
            if rate := config.pop("decay", None):
                if isinstance(first := config["learning_rate"], dict):
                    raise NotKept("Keras 3 has no decay of a schedule")
                steps = {"initial_learning_rate": first, "decay_steps": 1, "decay_rate": rate}
                config["learning_rate"] = {"class_name": "InverseTimeDecay", "config": steps}
        _locate_schedule(config)
        entry = {"module": "keras.optimizers", "class_name": self.class_name, "config": config}
        return entry | {"registered_name": None}

    def for_keras_2(self, *, keeps_lr: bool, loads_in_keras_3: bool) -> dict[str, Any]:
        """`keeps_lr` says that the source's own Keras knows no other name for the learning rate."""
        if self.class_name in ("AdamW", "Lion", "Lamb") or self.class_name not in _SLOTS:
            raise NotKept(f"an .h5 with the optimizer {self.class_name} would not load everywhere")
        config = self._settings(also=("decay", "schedule_decay"))
        _locate_schedule(config)
        if config.get("schedule_decay") == 0.004:
            del config["schedule_decay"]
        if keeps_lr:
            rate = config.pop("learning_rate")
            # Keras 3 rejects `lr`, so it is left out where every Keras then has the same rate.
            is_default = math.isclose(rate, _COMMON_RATES.get(self.class_name, -1), rel_tol=1e-6)
            if not (is_default and loads_in_keras_3):
                config["lr"] = rate
        elif loads_in_keras_3 and "schedule_decay" in config:
            raise NotKept("Keras 3 would not load an .h5 with Nadam's schedule_decay")
        return {"class_name": self.class_name, "config": config}

    def _settings(self, also: tuple[str, ...]) -> dict[str, Any]:
        settings = {}
        for key, value in self.config.items():
            name = "learning_rate" if key == "lr" else key
            if (_OWN_SETTINGS.fullmatch(name) and value is not None) or (value and name in also):
                settings[name] = value
            elif value and name not in _WITHOUT_EFFECT:
                raise NotKept(f"the output's Keras has no {name} for {self.class_name}")
        return settings


def _locate_schedule(config: dict[str, Any]) -> None:
    """Keras 3 finds a class only by its module."""
    if isinstance(schedule := config.get("learning_rate"), dict):
        if not _SCHEDULES.fullmatch(name := schedule["class_name"]):
            raise NotKept(f"the schedule {name} is not one of Keras's own")
        place = {"module": "keras.optimizers.schedules", "registered_name": None}
        config["learning_rate"] = {"class_name": name, "config": schedule["config"], **place}
