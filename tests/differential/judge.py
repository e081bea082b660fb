"""Converts a random model and compares the result with Keras, in the target's real library."""

import filecmp
import importlib
from typing import NamedTuple

import numpy as np
import tensorflow as tf
import torch
from safetensors.torch import load_file

import cudnn_convert
from tests.differential.models import BATCH, run
from tests.frameworks.onnx.running import run_onnx
from tests.frameworks.pytorch.module.running import run_module, to_module

TARGETS = ("onnx", "py", "keras", "h5", "safetensors")
FAULTS = ("wrong", "unloadable", "failed")
_TOLERANCE = 3e-4


class Verdict(NamedTuple):
    kind: str
    """right, refused, unjudged, or one of `FAULTS`."""
    detail: str = ""


def save(sample, folder):
    """Mostly in the usual container of the sample's Keras, and now and then in the other one."""
    usual, other = ("keras", "h5") if sample.package == "keras" else ("h5", "keras")
    path = folder / f"source.{other if sample.seed % 10 >= 8 else usual}"
    try:
        sample.model.save(path)
    except Exception:
        return None
    return path


def judge(sample, source, target):
    if source is None:
        return Verdict("unjudged", "Keras cannot save the model")
    output = source.with_name(f"output.{target}")
    try:
        if target == "py":
            _, model = to_module(source, source.parent)
            return _compare(run_module(model, *sample.inputs), sample.outputs)
        report = cudnn_convert.convert(source, output, force=True)
    except cudnn_convert.Refused as refusal:
        return Verdict("refused", str(refusal))
    except Exception as error:
        return Verdict("failed", _summary(error))
    try:
        verdict = _CHECKS[target](sample, output, report)
    except Exception as error:
        verdict = Verdict("unloadable", _summary(error))
    if verdict.kind in FAULTS and target in ("keras", "h5"):
        return _excuse(sample, source, output, verdict) or verdict
    return verdict


def _excuse(sample, source, output, verdict):
    """A file cannot be better than its source where Keras itself does not read that back."""
    try:
        reloaded = _run_file(sample.package, source, sample.inputs)
    except Exception:
        unloadable = verdict.kind == "unloadable" and output.suffix == source.suffix
        return Verdict("unjudged", "Keras cannot load its own file") if unloadable else None
    if verdict.kind == "wrong" and _compare(reloaded, sample.outputs).kind == "wrong":
        package = "keras" if output.suffix == ".keras" else "tf_keras"
        if _compare(_run_file(package, output, sample.inputs), reloaded).kind == "right":
            return Verdict("unjudged", "it computes what Keras does after loading its own file")
    return None


def _run_file(package, path, inputs):
    return run(importlib.import_module(package).models.load_model(path, compile=False), inputs)


def _compare(found, expected):
    shapes = [[y.shape for y in side] for side in (found, expected)]
    if shapes[0] != shapes[1]:
        return Verdict("wrong", f"the shapes are {shapes[0]}, not {shapes[1]}")
    pairs = zip(found, expected, strict=True)
    error = np.max([np.abs(a - b).max() / max(1, np.abs(b).max()) for a, b in pairs])
    return Verdict("right") if error < _TOLERANCE else Verdict("wrong", f"off by {error:.3g}")


def _check_onnx(sample, output, report):
    return _compare(run_onnx(output, *sample.inputs), sample.outputs)


def _check_keras(sample, output, report):
    return _compare(_run_file("keras", output, sample.inputs), sample.outputs)


def _check_h5(sample, output, report):
    """It is for Keras 2. Keras 3 may fail on it, but may not compute something else."""
    verdicts = {}
    for package in ("tf_keras", "keras"):
        try:
            verdicts[package] = _compare(_run_file(package, output, sample.inputs), sample.outputs)
        except Exception as error:
            verdicts[package] = Verdict("unloadable", _summary(error))
    # A copy of the user's own file is no worse than that file.
    if filecmp.cmp(output, report.source.path, shallow=False):
        return verdicts[sample.package]
    if verdicts["tf_keras"].kind == "right" and verdicts["keras"].kind == "wrong":
        return Verdict("wrong", f"in Keras 3, {verdicts['keras'].detail}")
    return verdicts["tf_keras"]


def _check_stacks(sample, output, report):
    """torch.nn runs each stack that is one whole Keras layer; Keras steps that layer's cells."""
    tensors = load_file(output)
    layers = {layer.name: layer for layer in sample.model._flatten_layers()}
    found, expected = [], []
    for stack in report.stacks:
        layer = layers.get(stack.name.rpartition("/")[2])
        if layer is None or (stack.bidirectional and stack.go_backwards):
            continue
        kind = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}.get(stack.cell, torch.nn.RNN)
        prefix = f"{stack.target_name}." if stack.target_name else ""
        options = {"bias": f"{prefix}bias_ih_l0" in tensors, "bidirectional": stack.bidirectional}
        options |= {"nonlinearity": "relu"} if stack.cell == "rnn_relu" else {}
        module = kind(stack.input_size, stack.hidden_size, **options)
        module.load_state_dict({key: tensors[prefix + key] for key in module.state_dict()})
        x = np.random.default_rng(0).normal(size=(5, BATCH, stack.input_size)).astype("float32")
        found.append(module(torch.from_numpy(x))[0].detach().numpy())
        if stack.bidirectional:
            backward = _stepped(layer.backward_layer.cell, x[::-1])[::-1]
            expected.append(np.concatenate([_stepped(layer.forward_layer.cell, x), backward], -1))
        else:
            expected.append(_stepped(layer.cell, x))
    return _compare(found, expected) if found else Verdict("unjudged", "no stack is a whole layer")


def _stepped(cell, x):
    states = [tf.zeros((x.shape[1], size)) for size in tf.nest.flatten(cell.state_size)]
    outputs = []
    for step in x:
        y, states = cell(tf.constant(step), tf.nest.flatten(states), training=False)
        outputs.append(y.numpy())
    return np.stack(outputs)


def _summary(error):
    text = " ".join(str(error).split())
    return (
        f"{type(error).__name__}: {text if len(text) < 400 else text[:150] + ' ... ' + text[-250:]}"
    )


_CHECKS = {
    "onnx": _check_onnx,
    "keras": _check_keras,
    "h5": _check_h5,
    "safetensors": _check_stacks,
}
