"""Losses and metrics, in forms that the output's Keras loads without `custom_objects`."""

from __future__ import annotations

import re
from typing import Any

from cudnn_convert.frameworks.keras.file.classes import snake_case
from cudnn_convert.frameworks.keras.file.model import KerasLayer, ports_in
from cudnn_convert.frameworks.keras.training.optimizers import NotKept

_LOSSES = (
    r"mean_(squared|absolute|absolute_percentage|squared_logarithmic)_error|poisson|kl_divergence"
    r"|(binary|categorical|sparse_categorical)_crossentropy|(squared_|categorical_)?hinge"
)
_KNOWN = {
    "losses": re.compile(rf"{_LOSSES}|log_cosh|huber|cosine_similarity|binary_focal_crossentropy"),
    "metrics": re.compile(rf"{_LOSSES}|(binary|(sparse_)?(top_k_)?categorical)_accuracy"),
}
_METRIC_CLASSES = re.compile(
    r"Accuracy|AUC|Precision|Recall|RootMeanSquaredError|(True|False)(Posi|Nega)tives"
)
_SHORT_NAMES = {
    "mse": "mean_squared_error",
    "mae": "mean_absolute_error",
    "mape": "mean_absolute_percentage_error",
    "msle": "mean_squared_logarithmic_error",
}
_OLD_NAMES = {"logcosh": "log_cosh", "kld": "kl_divergence"} | {
    "kullback_leibler_divergence": "kl_divergence"
}
_REDUCTIONS = {"auto": "sum_over_batch_size", "mean": "sum_over_batch_size", None: "none"}
_BY_LOSS = ("accuracy", "acc", "crossentropy", "ce")
"""Metrics whose function `compile` chooses."""
_SETTINGS = re.compile(
    r"name|reduction|from_logits|label_smoothing|axis|delta|ignore_class|k|top_k|class_id"
    r"|thresholds?|num_thresholds|curve|summation_method|multi_label"
)


def output_names(model: KerasLayer) -> list[str]:
    """The keys of a dict of losses."""
    if isinstance(model.outputs, dict):
        return sorted(model.outputs)
    return [port.layer for port in ports_in(model.outputs)] or [model.layers[-1].name]


def per_output(value: Any, names: list[str]) -> list[Any]:
    """A loss or a loss's weight for each output, or None."""
    if isinstance(value, dict) and "class_name" not in value:
        if not value.keys() <= set(names):
            raise NotKept("the compile settings name outputs that the model's config does not")
        return [value.get(name) for name in names]
    values = value if isinstance(value, list) else [value] * len(names)
    if len(values) != len(names):
        raise NotKept("the compile settings do not have one entry for each output")
    return values


def metrics_per_output(value: Any, names: list[str], major: int) -> list[list[Any]]:
    """Keras 2 gives a flat list to every output, and Keras 3 one of its items to each."""
    is_flat = isinstance(value, list) and not any(isinstance(item, list) for item in value)
    if is_flat and (major == 2 or len(names) == 1 or not value):
        return [value] * len(names)
    lists = (each if isinstance(each, list) else [each] for each in per_output(value, names))
    return [list(filter(None, each)) for each in lists]


def translated(entry: Any, kind: str, source_major: int, major: int) -> Any:
    """One of the `losses` or `metrics`."""
    if not isinstance(entry, dict):
        return entry and _function(str(entry), kind, major)
    name, config, module = entry["class_name"], entry["config"], entry.get("module")
    if source_major == major == 3 and str(module).startswith("keras.") and "fn" not in config:
        return entry
    if name == "function":
        return _function(config, kind, major)
    if name == "MeanMetricWrapper" and isinstance(config.get("fn"), str):
        is_chosen = config.get("name") in (*_BY_LOSS, *_SHORT_NAMES)
        return _function(config["name"] if is_chosen else config["fn"], kind, major)
    settings = {
        key: value
        for key, value in config.items()
        if key not in ("fn", "dtype") and value is not None and (key, value) != ("axis", -1)
    }
    if "reduction" in config:
        settings["reduction"] = _REDUCTIONS.get(config["reduction"], config["reduction"])
    is_known = _KNOWN[kind].fullmatch(snake_case(name)) or _METRIC_CLASSES.fullmatch(name)
    is_own = re.match(r"(tf_)?keras\.", module or "keras.")
    only_in_keras_3 = settings.get("reduction") == "mean_with_sample_weight"
    if only_in_keras_3 or not (is_known and is_own and all(map(_SETTINGS.fullmatch, settings))):
        raise NotKept(name)
    place = {"module": f"keras.{kind}", "registered_name": None} if major == 3 else {}
    return {"class_name": name, "config": settings, **place}


def _function(name: str, kind: str, major: int) -> str:
    full = _SHORT_NAMES.get(name.lower(), name)
    if major == 3:
        full = _OLD_NAMES.get(name.lower(), full)
    if not (_KNOWN[kind].fullmatch(full) or (kind == "metrics" and name in _BY_LOSS)):
        raise NotKept(name)
    # A metric is logged under its name, but Keras 3 finds no short one in an .h5.
    return name if major == 3 and name in _SHORT_NAMES else full
