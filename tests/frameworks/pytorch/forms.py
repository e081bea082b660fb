"""What the tests of PyTorch's forms share."""

import torch
from safetensors.torch import load_file

import cudnn_convert


def export(source, **options):
    """The report, and the tensors that were written."""
    output = source.parent / "out.safetensors"
    report = cudnn_convert.convert(source, output, force=True, **options)
    return report, load_file(output)


def saved(folder, value):
    torch.save(value, folder / "in.pt")
    return folder / "in.pt"


def assert_equal(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


def notes(report, kind):
    return "\n".join(str(note) for note in report.notes if note.kind == kind)
