"""SINGA's containers, read and assembled without the code under test."""

import io
import json
import struct
import zipfile

import numpy as np


def read_zip(path):
    """The arrays and their attributes, as `Model.load_states` opens them."""
    with zipfile.ZipFile(path) as archive:
        assert archive.namelist() == ["tensor_dict.npz", "states_attr.json"]
        arrays = dict(np.load(io.BytesIO(archive.read("tensor_dict.npz"))))
        return arrays, json.loads(archive.read("states_attr.json"))


def write_zip(path, arrays, auxiliary=()):
    """As `Model.save_states` does."""
    inner = io.BytesIO()
    np.savez(inner, **arrays)
    attributes = {name: {"state_type": int(name in auxiliary)} for name in arrays}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("tensor_dict.npz", inner.getvalue())
        archive.writestr("states_attr.json", json.dumps(attributes))
    return path


def record(name, message):
    """One tensor of a snapshot."""
    key = name.encode()
    return b"sg\1\0" + struct.pack("<Q", len(key)) + key + struct.pack("<Q", len(message)) + message


def run_cpu_layer(arrays, path, x, activation=np.tanh):
    """The equations of layer.LSTM and layer.RNN, which a test holds to SINGA's recorded output."""
    own = {name.rpartition(".")[2]: a for name, a in arrays.items() if name.startswith(path + ".")}
    h = c = np.zeros((x.shape[1], len(own.get("Wh", own.get("Wh_i")))))
    outputs = []
    for step in x:
        if "Wx" in own:
            h = activation(step @ own["Wx"] + h @ own["Wh"] + own["b"])
        else:
            i, f, o, g = (
                step @ own[f"Wx_{k}"] + own[f"Bx_{k}"] + h @ own[f"Wh_{k}"] + own[f"Bh_{k}"]
                for k in "ifog"
            )
            c = c / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
            h = np.tanh(c) / (1 + np.exp(-o))
        outputs.append(h)
    return np.stack(outputs)
