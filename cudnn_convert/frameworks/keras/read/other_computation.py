"""What a Keras model computes besides its recurrent layers."""

from __future__ import annotations

from collections.abc import Iterator

from cudnn_convert.frameworks.keras.file.model import KerasLayer

_IDLE_AT_INFERENCE = frozenset(
    {"InputLayer", "Identity", "ActivityRegularization", "GaussianNoise", "GaussianDropout"}
    | {"Dropout", "AlphaDropout", "SpatialDropout1D"}
)


def other_layers(model: KerasLayer) -> Iterator[str]:
    """By path and class. Weights without a model show no computation."""
    for layer in model.layers:
        if layer.is_model:
            yield from other_layers(layer)
        elif not (_is_idle(layer) or _is_only_recurrent(layer)) and layer.class_name:
            yield f"{layer.path} ({layer.class_name})"


def _is_idle(layer: KerasLayer) -> bool:
    in_training = any(call.kwargs.get("training") for call in layer.calls)
    return layer.kind in _IDLE_AT_INFERENCE and not in_training


def _is_only_recurrent(layer: KerasLayer) -> bool:
    """Its masks, states and merging are the `surroundings` of its stacks."""
    gives_states = any(inner.config.get("return_state") for inner in layer.walk())
    return layer.builtin and any(inner.stacks for inner in layer.walk()) and not gives_states
