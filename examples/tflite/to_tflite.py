"""A .keras model to TFLite with built-in ops only, compared with a recorded output."""

import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

source, recording, destination = sys.argv[1:]
recorded = np.load(recording)
x, expected = recorded["model.x"].astype("float32"), recorded["model.y"]

# Every size is fixed, that of time too. With a free one, the loop needs TensorFlow's own ops.
signature = [tf.TensorSpec((1, *x.shape[1:]), tf.float32)]
with tempfile.TemporaryDirectory() as folder:
    keras.models.load_model(source).export(folder, input_signature=signature, verbose=False)
    converter = tf.lite.TFLiteConverter.from_saved_model(folder)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    Path(destination).write_bytes(converter.convert())

run = tf.lite.Interpreter(destination).get_signature_runner("serving_default")
(name,) = run.get_input_details()
found = np.concatenate([y for row in x for y in run(**{name: row[None]}).values()])
np.testing.assert_allclose(found, expected, atol=1e-5)
print(f"{destination} matches the recording to {np.abs(found - expected).max():.1e}")
