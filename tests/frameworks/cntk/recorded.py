"""The models that record.py made in CNTK, and the ways to run and to alter them."""

import numpy as np

import cudnn_convert
from cudnn_convert.frameworks.cntk.file.decode import decode
from cudnn_convert.frameworks.cntk.file.encode import encode
from tests.cases import DATA, assert_close

FOLDER = DATA / "cntk" / "recorded"
NAMES = sorted(path.stem for path in FOLDER.glob("*.npz"))


def model(name):
    return FOLDER / f"{name}.cntk"


def arrays(name, side):
    """The inputs (x) or the outputs (y), batch-major."""
    found = np.load(FOLDER / f"{name}.npz")
    return [found[f"{side}{index}"] for index in range(sum(key[0] == side for key in found))]


def document_of(path):
    return decode(memoryview(path.read_bytes()), str(path))


def altered(source, destination, change):
    document = document_of(source)
    change(document)
    encode(document, destination)
    return destination


def functions(document, op):
    return [function for function in document["primitive_functions"] if function["op"] == op]


def run_as_onnx(source, scratch, inputs, **options):
    import onnx
    import onnxruntime

    path = scratch / "model.onnx"
    cudnn_convert.convert(source, path, force=True, **options)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    ports = zip(session.get_inputs(), inputs, strict=True)
    types = {"tensor(float16)": np.float16, "tensor(float)": np.float32}
    return session.run(None, {port.name: x.astype(types[port.type]) for port, x in ports})


def assert_computes(source, name, scratch, tolerance=5e-5, **options):
    """The whole model gives what CNTK computed for the recorded model of this name."""
    found = run_as_onnx(source, scratch, arrays(name, "x"), **options)
    for y, expected in zip(found, arrays(name, "y"), strict=True):
        assert_close(y, expected, tolerance)
