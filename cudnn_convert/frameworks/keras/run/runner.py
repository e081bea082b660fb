"""Keras models in Keras 3, in its safe mode."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.library import ModelInput, NotRunnable, RunnablePart
from cudnn_convert.core.arrays import Array
from cudnn_convert.core.notes import listed
from cudnn_convert.core.optional import require
from cudnn_convert.frameworks.keras.file.model import KerasFile
from cudnn_convert.frameworks.keras.file.obstacles import keras_3_obstacles
from cudnn_convert.frameworks.keras.run.safety import is_archive, refuse_code, stored_config

NEEDS_CPU_FORM = True


class KerasModel:
    library = "Keras"

    def __init__(self, checkpoint: Checkpoint, exported: bool) -> None:
        path = checkpoint.path.absolute()
        config = stored_config(path)
        if config is None:
            raise NotRunnable(
                "not run: the file holds weights alone. With --architecture, convert it to .keras"
            )
        _refuse_keras_2(checkpoint)
        self._keras = keras = require("keras", "--runtime")
        refuse_code(config, keras)
        # Keras goes by the extension, and may unpack a file beside it.
        with tempfile.TemporaryDirectory(prefix="cudnn-convert-") as folder, keras.device("cpu"):
            link = Path(folder, "model")
            if not path.is_dir():
                link = link.with_suffix(".keras" if is_archive(path) else ".h5")
            link.symlink_to(path)
            self._model = keras.saving.load_model(link, compile=False, safe_mode=True)
        self.inputs = [
            ModelInput(tensor.name, np.dtype(tensor.dtype), tuple(tensor.shape))
            for tensor in getattr(self._model, "inputs", None) or ()
        ]

    def run(self, feeds: Mapping[str, Array], wanted: Sequence[str] = ()) -> dict[str, Array]:
        keras, model = self._keras, self._model
        with keras.device("cpu"):
            flat = [keras.ops.convert_to_tensor(feeds[port.name]) for port in self.inputs]
            single = isinstance(model, keras.Sequential)
            x = flat[0] if single else keras.tree.pack_sequence_as(model.input, flat)
            y = model(x, training=False)
        named = y if isinstance(y, dict) and not any(map(keras.tree.is_nested, y.values())) else {}
        outputs = named or {f"output {i}": v for i, v in enumerate(keras.tree.flatten(y))}
        return {name: keras.ops.convert_to_numpy(value) for name, value in outputs.items()}

    def parts(self) -> Iterator[RunnablePart]:
        """Cells are stepped one by one: a layer may keep a state, or only the last step."""
        layers = self._keras.layers
        plain = (layers.LSTMCell, layers.GRUCell, layers.SimpleRNNCell)
        for layer in self._model._flatten_layers():
            if isinstance(layer, layers.RNN):
                for cell in getattr(layer.cell, "cells", [layer.cell]):
                    if isinstance(cell, plain):
                        run = functools.partial(self._step_through, cell, layer.go_backwards)
                        yield RunnablePart(layer.name, cell.kernel.shape[0], run)

    def _step_through(self, cell: Any, backwards: bool, x: Array) -> Array:
        ops, order = self._keras.ops, np.s_[:: -1 if backwards else 1]
        outputs = []
        with self._keras.device("cpu"):
            states = cell.get_initial_state(x.shape[1])
            for step in x[order]:
                y, states = cell(ops.convert_to_tensor(step, cell.compute_dtype), states)
                outputs.append(ops.convert_to_numpy(y))
        return np.stack(outputs)[order]


def _refuse_keras_2(checkpoint: Checkpoint) -> None:
    """Keras 3 rejects some of Keras 2's .h5 files, and silently computes others differently."""
    document = checkpoint.parsed(KerasFile)
    is_old_h5 = checkpoint.format == "keras-h5" and document.major == 2
    if is_old_h5 and (reasons := keras_3_obstacles(document.model)):
        raise NotRunnable(
            "not run: --runtime uses Keras 3, and this file is for Keras 2 only, "
            f"as it has {listed(reasons)}"
        )


load = KerasModel
