"""Takes a model's compile settings and optimizer through a rewrite, or says what is dropped."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from cudnn_convert.core.notes import Note, listed
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.keras.file.model import KerasFile
from cudnn_convert.frameworks.keras.file.obstacles import keras_3_obstacles
from cudnn_convert.frameworks.keras.file.output import Form
from cudnn_convert.frameworks.keras.file.parse import load_json
from cudnn_convert.frameworks.keras.training import objectives, state
from cudnn_convert.frameworks.keras.training.optimizers import NotKept, Optimizer

_NEEDS_COMPILE_FALSE = (
    "Keras 3 loads this file only with compile=False, because it rejects Keras 2.2's name for "
    "the learning rate. For Keras 3, write .keras"
)


class Training:
    """Made before the model changes, so that the slots change with their weights."""

    def __init__(self, document: KerasFile, *, keeps_dtype: bool) -> None:
        self._major, self._is_standalone = document.major, document.release < (2, 4)
        self._settings: dict[str, Any] = {}
        self._optimizer: Optimizer | None = None
        self._counters: state.Counters | None = None
        self._problem = "only a whole model holds them"
        if not document.model.is_model:
            return
        text = document.extras[0].file.root.text("training_config")
        stated = document.model.envelope.get("compile_config")
        self._settings = load_json(text, "the training_config") if text else stated or {}
        if not self._settings:
            return
        self._outputs = objectives.output_names(document.model)
        entry = self._settings.get("optimizer_config") or self._settings.get("optimizer")
        try:
            self._optimizer = Optimizer.of(entry, self._major, self._is_standalone)
            self._problem = ""
            stored = state.stored_variables(document)
            if any(each.tensor.shape for each in stored) and not keeps_dtype:
                raise NotKept("the weights have another floating-point type now")
            if len(stored) > 2 or (stored and not self._optimizer.slot_groups()):
                self._counters = state.attach_slots(document, self._optimizer, stored)
        except NotKept as problem:
            self._problem = str(problem)

    def give_to(self, document: KerasFile, form: Form) -> Iterator[Note]:
        """Fills the rewritten model's `compile_config` and `optimizer_state`."""
        notes: list[Note] = []
        try:
            if not self._optimizer or form is Form.TREE:
                raise NotKept("only a whole model holds them" if self._optimizer else self._problem)
            document.compile_config = self._compile_config(document, form.major, notes)
        except NotKept as problem:
            message = f"{document.training}: {problem}. Compile again to go on training"
            yield Note("dropped", "", message)
            return
        yield from notes
        in_both = form is Form.LISTS and not keras_3_obstacles(document.model)
        if in_both and "lr" in document.compile_config["optimizer_config"]["config"]:
            in_both = False
            yield Note("caution", "", _NEEDS_COMPILE_FALSE)
        variables = [state.step_count(0)] if form is Form.ARCHIVE else []
        try:
            if self._problem:
                raise NotKept(self._problem)
            if self._counters:
                variables = state.listed_state(
                    document, self._optimizer, self._counters, form.major, in_both
                )
                yield from self._differences(form, in_both)
        except NotKept as problem:
            yield Note("dropped", "", f"optimizer state: {problem}. The optimizer starts afresh")
        if form is Form.ARCHIVE:
            rate = document.compile_config["optimizer"]["config"]["learning_rate"]
            if not isinstance(rate, dict):
                variables.insert(1, Tensor.of(np.array(rate, np.float32)))
        document.optimizer_state = variables

    def _compile_config(self, document: KerasFile, major: int, notes: list[Note]) -> dict[str, Any]:
        assert self._optimizer
        settings, model = self._settings, document.model
        names = objectives.output_names(model)
        if len(names) != len(self._outputs):
            raise NotKept("the output has other outputs than the source")

        def by_output(values: list[Any]) -> Any:
            if len(names) == 1 and not isinstance(model.outputs, dict):
                return values[0]
            if len(set(names)) < len(names):
                return values
            return {name: v for name, v in zip(names, values, strict=True) if v not in (None, [])}

        losses = objectives.per_output(settings.get("loss"), self._outputs)
        if not any(losses):
            raise NotKept("the model has no loss but what its code adds")
        try:
            losses = [objectives.translated(loss, "losses", self._major, major) for loss in losses]
        except NotKept as name:
            raise NotKept(f"load_model would need the loss {name} in custom_objects") from None
        config = {"loss": by_output(losses), "loss_weights": None}
        if settings.get("loss_weights"):
            weights = objectives.per_output(settings["loss_weights"], self._outputs)
            weights = [1.0 if weight is None else weight for weight in weights]
            config["loss_weights"] = by_output(weights) if weights[1:] else weights
        for key in ("metrics", "weighted_metrics"):
            lists = objectives.metrics_per_output(settings.get(key), self._outputs, self._major)
            config[key] = by_output([self._metrics(each, major, notes) for each in lists]) or None
        if major == 3:
            kept = ("run_eagerly", "steps_per_execution", "jit_compile") if self._major == 3 else ()
            config |= {key: settings[key] for key in kept if key in settings}
            return {"optimizer": self._optimizer.for_keras_3(), **config}
        config["optimizer_config"] = self._optimizer.for_keras_2(
            keeps_lr="lr" in self._optimizer.config and not document.from_keras_1,
            loads_in_keras_3=not keras_3_obstacles(model),
        )
        return config | {"sample_weight_mode": settings.get("sample_weight_mode")}

    def _metrics(self, entries: list[Any], major: int, notes: list[Note]) -> list[Any]:
        kept, unknown = [], []
        for entry in entries:
            try:
                kept.append(objectives.translated(entry, "metrics", self._major, major))
            except NotKept as name:
                unknown.append(str(name))
        if unknown:
            message = f"the metric {listed(unknown)}, which load_model would need in custom_objects"
            notes.append(Note("dropped", "", message))
        return kept

    def _differences(self, form: Form, in_both: bool) -> Iterator[Note]:
        assert self._optimizer
        name = self._optimizer.class_name
        adds_outside = name in ("RMSprop", "Adagrad") and not self._optimizer.config.get("momentum")
        if adds_outside and self._optimizer.is_legacy != (form is Form.LISTS):
            place = "outside" if form is Form.LISTS else "inside"
            yield Note("changed", "", f"{name} now adds its epsilon {place} the square root")
        if in_both:
            message = "the optimizer's state is for Keras 2. To go on in Keras 3, write .keras"
            yield Note("hint", "", message)
