"""The models that tests/data/mxnet/models/record.py wrote with MXNet, and ways to alter them."""

import json
import shutil

import numpy as np

import cudnn_convert
from tests.cases import DATA, error

FOLDER = DATA / "mxnet" / "models"
MODELS = sorted(path.name.removesuffix("-symbol.json") for path in FOLDER.glob("*-symbol.json"))


def params(name):
    return FOLDER / f"{name}-0000.params"


def runs(name):
    """The inputs by name and the outputs in order, for each recorded run."""
    probes = dict(np.load(FOLDER / f"{name}.npz"))
    for run in sorted({key[0] for key in probes}):
        feeds = {key[2:]: value for key, value in probes.items() if key[0] == run}
        count = sum(key.startswith("y") for key in feeds)
        yield feeds, [feeds.pop(f"y{index}") for index in range(count)]


def altered(source, folder, change):
    """A copy of a checkpoint whose parsed symbol went through `change`."""
    (symbol,) = source.parent.glob(source.name.rpartition("-")[0] + "-symbol.json")
    document = json.loads(symbol.read_text())
    change(document)
    (folder / "altered-symbol.json").write_text(json.dumps(document))
    return shutil.copyfile(source, folder / "altered-0000.params")


def with_attributes(source, folder, op, **attrs):
    def change(document):
        node = next(node for node in document["nodes"] if node["op"] == op)
        node.setdefault("attrs", {}).update(attrs)

    return altered(source, folder, change)


def onnx_session(source, folder, **options):
    import onnx
    import onnxruntime

    path = folder / "whole.onnx"
    report = cudnn_convert.convert(source, path, force=True, **options)
    assert report.mode == "model"
    onnx.checker.check_model(path, full_check=True)
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def assert_computes(session, name):
    """What MXNet computed for the model of this name."""
    for feeds, expected in runs(name):
        assert {port.name for port in session.get_inputs()} == feeds.keys()
        found = session.run(None, feeds)
        errors = zip(session.get_outputs(), found, expected, strict=False)
        assert found
        assert [port.name for port, y, due in errors if error(y, due) > 5e-5] == []
