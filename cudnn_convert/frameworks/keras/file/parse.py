"""A model's JSON config, in the form of any Keras from 2.0 on, to a tree of layers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from cudnn_convert.containers.json_text import parse_json
from cudnn_convert.core.names import unique_name
from cudnn_convert.errors import UnreadableSource
from cudnn_convert.frameworks.keras.file.call_order import check_wiring, damaged, used_ports
from cudnn_convert.frameworks.keras.file.classes import (
    ACTIVATION_KEYS,
    ACTIVATIONS_SINCE,
    CHILD_KEYS,
    OPERATION_MODULES,
    RECURRENT,
    call_arguments,
    is_builtin,
    operation_envelope,
)
from cudnn_convert.frameworks.keras.file.model import (
    Call,
    KerasLayer,
    KerasPort,
    map_ports,
    ports_in,
    rewire,
)

CONSTANT = "_CONSTANT_VALUE"
"""Keras 2's stand-in for a layer's name, where a call's first argument is no tensor."""
GUARD_KEY = "batch_size"
GUARD_TEXT = "This file is for Keras 2, such as tf-keras. For Keras 3, cudnn-convert writes .keras"
"""Keras 2 ignores this argument of a layer. Keras 3 rejects it, and prints the text."""
_PLAIN_POLICIES = ("Policy", "PolicyV1", "DTypePolicy", "FloatDTypePolicy")
_NOT_ENVELOPE = ("class_name", "config", "name", "inbound_nodes")


def load_json(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        document = parse_json(text, what, _untagged)
    except ValueError as error:
        raise UnreadableSource(f"{what} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise UnreadableSource(f"{what} is not a JSON object")
    return document


def _untagged(value: dict[str, Any]) -> Any:
    tagged = value.get("class_name") in ("__tuple__", "TensorShape") and "items" in value
    return value["items"] if tagged else value


def parse_model(entry: dict[str, Any], major: int) -> KerasLayer:
    model = _layer(entry, major)
    name_paths(model)
    return model


def name_paths(layer: KerasLayer) -> None:
    """Sets the path of everything below a layer."""
    for child in layer.layers:
        path = "/".join(filter(None, (layer.path, child.name))) if layer.is_model else layer.path
        for inner in (inner for found in child.found for inner in found.walk()):
            inner.path = path + inner.path.removeprefix(child.path)
        child.path = path
        name_paths(child)


def _layer(entry: Any, major: int) -> KerasLayer:
    class_name = entry.get("class_name") if isinstance(entry, dict) else None
    config = entry.get("config") if class_name else None
    if class_name == "Sequential" and isinstance(config, list):
        config = {"layers": config}
    if not isinstance(class_name, str) or not isinstance(config, dict):
        raise damaged(f"{str(entry)[:80]} is no layer")
    config = dict(config)
    if class_name == "Model" and "input_layers" in config:
        class_name = "Functional"
    name = config.pop("name", None)
    if config.get(GUARD_KEY) == GUARD_TEXT:
        del config[GUARD_KEY]
    has_settings = "trainable" in config
    if major == 3 and class_name in OPERATION_MODULES and not ("module" in entry or has_settings):
        # In .h5, only the lack of a layer's settings tells `x + y` from the layer Add.
        entry = entry | operation_envelope(class_name)
    layer = KerasLayer(
        class_name,
        str(entry.get("name") or name or class_name.lower()),
        config,
        builtin=is_builtin(class_name, entry.get("module"), config),
        envelope={key: value for key, value in entry.items() if key not in _NOT_ENVELOPE},
        takes_name=name is not None,
    )
    if "batch_input_shape" in config and layer.kind == "InputLayer":
        config["batch_shape"] = config.pop("batch_input_shape")
    for key in ACTIVATION_KEYS:
        function = config[key].get("config") if isinstance(config.get(key), dict) else None
        unknown = isinstance(function, str) and function not in ACTIVATIONS_SINCE
        if unknown and config[key] == users_function(str(function)):
            config[key] = function
    policy = config.get("dtype")
    if isinstance(policy, dict) and policy.get("class_name") in _PLAIN_POLICIES:
        config["dtype"] = policy["config"]["name"]
    if layer.kind in CHILD_KEYS:
        _children(layer, major)
    return layer


def users_function(name: str) -> dict[str, str]:
    """How we name one for Keras 3, which does not look for a mere name in `custom_objects`."""
    return {"module": "builtins", "class_name": "function", "config": name, "registered_name": name}


def _children(layer: KerasLayer, major: int) -> None:
    first_key = CHILD_KEYS[layer.kind][0]
    entries = layer.config.pop(first_key, None)
    if entries is None:
        raise damaged(f"{layer.name} has no {first_key}")
    entries = entries if first_key.endswith("s") else [entries]
    layer.layers = [_layer(entry, major) for entry in entries]
    if layer.kind == "Bidirectional":
        stated = layer.config.pop("backward_layer", None)
        backward = _layer(stated or entries[0], major)
        if not stated:
            backward.config["go_backwards"] = not backward.config.get("go_backwards")
        layer.layers.append(backward)
    elif layer.kind == "Sequential":
        _add_input(layer)
    elif layer.kind == "Functional":
        _wire(layer, entries, major)


def _add_input(model: KerasLayer) -> None:
    """Before TensorFlow 2.2 or so, the first layer holds the shape of a Sequential's input."""
    built = model.config.pop("build_input_shape", None) or model.built_shape
    if not model.layers or model.layers[0].kind == "InputLayer":
        return
    first = model.layers[0]
    while first.is_model and first.layers:
        first = first.layers[0]
    shape = first.config.get("batch_shape") or first.config.get("batch_input_shape") or built
    if isinstance(shape, list) and all(size is None or isinstance(size, int) for size in shape):
        dtype = first.config.get("dtype")
        dtype = dtype if isinstance(dtype, str) and "mixed" not in dtype else "float32"
        name = unique_name(f"{model.layers[0].name}_input", {layer.name for layer in model.layers})
        model.layers.insert(
            0, KerasLayer("InputLayer", name, {"batch_shape": shape, "dtype": dtype})
        )


def _wire(model: KerasLayer, entries: list[Any], major: int) -> None:
    by_name = model.by_name()
    if len(by_name) != len(model.layers):
        raise damaged(f"{model.name} uses a name twice")
    for layer, entry in zip(model.layers, entries, strict=True):
        nodes = filter(None, entry.get("inbound_nodes") or ())
        layer.calls = [_call(layer, node, by_name) for node in nodes]
        if layer.kind in RECURRENT:
            layer.calls = [_with_named_states(layer, call) for call in layer.calls]
    model.inputs = _references(model.config.pop("input_layers", None), by_name)
    model.outputs = _references(model.config.pop("output_layers", None), by_name)
    if major < 3:
        _count_calls_from_zero(model)
    else:
        # Keras 3 counts a nested functional model's construction as a call, but only here.
        nested = {layer.name for layer in model.layers if layer.kind == "Functional"}
        model.outputs = map_ports(
            model.outputs,
            lambda port: _shifted(port, 1) if port.call > 0 and port.layer in nested else port,
        )
    check_wiring(model)


def _count_calls_from_zero(model: KerasLayer) -> None:
    """In Keras 2 a nested model's call 0 is its own construction, if it was built with an input."""
    offsets = {layer.name: 1 for layer in model.layers if layer.is_model or not layer.builtin}
    for port in used_ports(model):
        if not port.call:
            offsets.pop(port.layer, None)
    rewire(model, lambda port: _shifted(port, offsets.get(port.layer, 0)))


def _shifted(port: KerasPort, offset: int) -> KerasPort:
    return replace(port, call=port.call - offset)


def _call(layer: KerasLayer, node: Any, by_name: dict[str, KerasLayer]) -> Call:
    if isinstance(node, dict) and node.keys() == {"args", "kwargs"}:
        call = Call(list(_keras_tensors(node["args"])), dict(_keras_tensors(node["kwargs"])))
        if call.kwargs.get("mask") is None:
            call.kwargs.pop("mask", None)  # only Keras 2 takes None to mean "ignore the mask"
        return with_keywords(layer, call) if "mask" in call_arguments(layer.kind) else call
    kwargs: dict[str, Any] = {}

    def argument(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: argument(item) for key, item in value.items()}
        if not isinstance(value, list) or not value:
            raise damaged(f"{value!r:.80} is no tensor")
        if not isinstance(value[0], str):
            return [argument(item) for item in value]
        kwargs.update(_references(value[3], by_name) if value[3:] else {})
        return value[2] if value[0] == CONSTANT else _port(value[:3])

    first = argument(node)
    # A layer's only input is stored in a list. A function's list is its own: `tf.stack([x])`.
    wrapped = isinstance(first, list) and len(first) == 1 and layer.class_name != "TFOpLambda"
    return Call([first[0] if wrapped else first], kwargs)


def with_keywords(layer: KerasLayer, call: Call) -> Call:
    """A call of Keras 3, with the input by position and all else by name."""
    names, args, kwargs = call_arguments(layer.kind), call.args, dict(call.kwargs)
    if not args:
        args = [kwargs.pop(key) for key in ("inputs", "sequences", "query") if key in kwargs]
    if not 0 < len(args) <= 1 + len(names):
        return call
    return Call(args[:1], dict(zip(names, args[1:], strict=False)) | kwargs)


def _port(reference: Any, spec: Any = None) -> KerasPort:
    reference = _keras_tensors(reference)  # Keras 3 may tag it as a tuple
    if [type(part) for part in reference] != [str, int, int]:
        raise damaged(f"{reference!r:.80} is no tensor")
    return KerasPort(reference[0], reference[1], reference[2], spec)


def _references(value: Any, by_name: dict[str, KerasLayer]) -> Any:
    """With each `[layer, call, output]` as a `KerasPort`."""
    if isinstance(value, dict) and value.get("class_name") == "__tuple__":
        value = _keras_tensors(value)
    if isinstance(value, dict):
        return {key: _references(item, by_name) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    if [type(part) for part in value] == [str, int, int] and value[0] in by_name:
        return _port(value)
    return [_references(item, by_name) for item in value]


def _keras_tensors(value: Any) -> Any:
    """With each tensor of Keras 3 as a `KerasPort`, and its tuples as lists."""
    if isinstance(value, list):
        return [_keras_tensors(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("class_name") == "__keras_tensor__":
        spec = dict(value["config"])
        return _port(spec.pop("keras_history"), spec)
    if value.get("class_name") == "__tuple__":
        items = value["config"]
        return _keras_tensors(items["value"] if isinstance(items, dict) else items)
    return {key: _keras_tensors(item) for key, item in value.items()}


def _with_named_states(layer: KerasLayer, call: Call) -> Call:
    """Keras 2 appends a recurrent layer's states, and then its constants, to its input."""
    args, kwargs = call.args, dict(call.kwargs)
    if len(call.inputs) > 1 and not isinstance(args[0], dict):
        first, *extra = call.inputs
        cut = len(extra) - int(layer.config.get("num_constants") or 0)
        args = [first]
        kwargs |= {"initial_state": extra[:cut], "constants": extra[cut:]}
    for key in ("initial_state", "constants"):
        if ports := ports_in(kwargs.get(key)):
            kwargs[key] = ports
        elif not kwargs.get(key):
            kwargs.pop(key, None)
    return Call(args, kwargs)
