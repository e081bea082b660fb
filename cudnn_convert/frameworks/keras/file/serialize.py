"""A tree of layers as the JSON config of Keras 2 or Keras 3."""

from __future__ import annotations

from typing import Any

from cudnn_convert.frameworks.keras.file.classes import (
    ACTIVATION_KEYS,
    ACTIVATIONS_SINCE,
    CHILD_KEYS,
    RECURRENT,
)
from cudnn_convert.frameworks.keras.file.model import (
    Call,
    KerasLayer,
    KerasPort,
    map_ports,
    ports_in,
)
from cudnn_convert.frameworks.keras.file.obstacles import keras_3_obstacles
from cudnn_convert.frameworks.keras.file.parse import (
    CONSTANT,
    GUARD_KEY,
    GUARD_TEXT,
    users_function,
)

_MODULES = {"Functional": "keras.src.models.functional", "Sequential": "keras"}
_ENVELOPE_KEYS = ("module", "registered_name", "build_config")


def serialize(model: KerasLayer, major: int) -> dict[str, Any]:
    """A config for Keras 2 alone gets an argument on which Keras 3 stops with a clear message."""
    guarded = _layer_to_guard(model) if major == 2 and keras_3_obstacles(model) else None
    return _entry(model, major, guarded)


def _layer_to_guard(model: KerasLayer) -> KerasLayer | None:
    """The first that Keras 3 creates. An Embedding would take the argument for its batch size."""
    unfit = ("", "InputLayer", "Embedding")
    return next((each for each in model.walk() if each.kind not in unfit and not each.layers), None)


def _entry(
    layer: KerasLayer, major: int, guarded: KerasLayer | None, wrapped: bool = False
) -> dict[str, Any]:
    entry = {key: value for key, value in layer.envelope.items() if key in _ENVELOPE_KEYS}
    config = {"name": layer.name, **layer.config}
    if layer.is_operation and not layer.takes_name:
        del config["name"]
    if layer is guarded:
        config[GUARD_KEY] = GUARD_TEXT
    class_name = layer.class_name
    if class_name == "InputLayer" and major == 3 and not layer.envelope:
        pass  # an input without a module makes Keras 3 build a Sequential that has no build_config
    elif layer.builtin and major == 3:
        entry |= {"module": _MODULES.get(class_name, "keras.layers")}
        entry.setdefault("registered_name", None)
        for key in ACTIVATION_KEYS:
            if isinstance(name := config.get(key), str) and name not in ACTIVATIONS_SINCE:
                config[key] = users_function(name)
        if class_name != "InputLayer" and isinstance(config.get("dtype"), str):
            policy = {"class_name": "DTypePolicy", "config": {"name": config["dtype"]}}
            config["dtype"] = {"module": "keras", **policy, "registered_name": None}
    elif layer.builtin:
        # Keras 3 finds a wrapped class only by its module, and converts old configs only without.
        findable = wrapped and class_name != "Functional"  # which is for Keras 2 alone
        entry = {"module": _MODULES.get(class_name, "keras.layers")} if findable else {}
        class_name = "Model" if class_name == "Functional" else class_name
        if "batch_shape" in config and class_name == "InputLayer":
            config["batch_input_shape"] = config.pop("batch_shape")
    if layer.kind in CHILD_KEYS:
        children = [_entry(child, major, guarded, not layer.is_model) for child in layer.layers]
        keys = CHILD_KEYS[layer.kind]
        if layer.kind == "Bidirectional" and major == 2 and _backward_is_implied(layer):
            children.pop()
        elif layer.kind == "Bidirectional" and layer.layers[0].name == layer.layers[1].name:
            children[1]["config"]["name"] = f"backward_{layer.layers[1].name}"
        if keys[0].endswith("s"):
            config[keys[0]] = children
        else:
            config.update(zip(keys, children, strict=False))
        if layer.kind == "Functional":
            config |= _wiring(layer, children, major)
    return {"class_name": class_name, "config": config, **entry}


def _backward_is_implied(layer: KerasLayer) -> bool:
    """Keras 2.2 knows no `backward_layer`. Keras 3 now and then fails to load without one."""
    forward, backward = ([(i.class_name, i.config) for i in half.walk()] for half in layer.layers)
    turned = forward[0][1] | {"go_backwards": not forward[0][1].get("go_backwards")}
    return backward == [(forward[0][0], turned), *forward[1:]]


def _wiring(model: KerasLayer, entries: list[dict[str, Any]], major: int) -> dict[str, Any]:
    built = {
        layer.name
        for layer in model.layers
        if layer.kind == "Functional"
        or "input_layers" in layer.config
        or (major == 2 and layer.states_input)
    }

    def reference(port: KerasPort) -> list[Any]:
        """A nested model's call 0 is its own construction."""
        return [port.layer, port.call + 1 if port.layer in built else port.call, port.output]

    for layer, entry in zip(model.layers, entries, strict=True):
        entry["name"] = layer.name
        entry["inbound_nodes"] = [
            _keras_3_node(call) if major == 3 else _keras_2_node(layer, call, reference)
            for call in layer.calls
        ]
    ends = {}
    for key, ports in (("input_layers", model.inputs), ("output_layers", model.outputs)):
        if not isinstance(ports, dict) and len(ports_in(ports)) == 1:
            ports = ports_in(ports) if major == 2 else ports_in(ports)[0]
        ends[key] = map_ports(ports, reference)
    return ends


def _keras_3_node(call: Call) -> dict[str, Any]:
    def tensor(port: KerasPort) -> dict[str, Any]:
        spec = port.spec or {"shape": [], "dtype": "float32"}
        history = [port.layer, port.call, port.output]
        return {"class_name": "__keras_tensor__", "config": {**spec, "keras_history": history}}

    return {"args": map_ports(call.args, tensor), "kwargs": map_ports(call.kwargs, tensor)}


def _keras_2_node(layer: KerasLayer, call: Call, reference: Any) -> Any:
    first, kwargs = call.args[0], dict(call.kwargs)
    if layer.kind in RECURRENT and isinstance(first, KerasPort):
        named = [key for key in ("initial_state", "constants") if ports_in(kwargs.get(key))]
        first = [first, *(port for key in named for port in kwargs.pop(key))]
    kwargs = map_ports(kwargs, reference)

    def argument(value: Any) -> Any:
        if isinstance(value, KerasPort):
            return [*reference(value), kwargs]
        if not ports_in(value):
            return [CONSTANT, -1, value, kwargs]
        if isinstance(value, dict):
            return {key: argument(item) for key, item in value.items()}
        return [argument(item) for item in value]

    bare = layer.class_name in ("TFOpLambda", "SlicingOpLambda")
    return [argument(first)] if isinstance(first, KerasPort) and not bare else argument(first)
