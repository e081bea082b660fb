"""One step of a cell, as torch.onnx exports it.

The dynamo exporter needs onnxscript, so its files are recorded. To record them again, install that
and run `python -m tests.frameworks.onnx.test_steps`.
"""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import cudnn_convert
from cudnn_convert.errors import Refused
from cudnn_convert.rnn.forward import run_stack
from tests.cases import DATA, assert_close, assert_recorded_outputs, case

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

FOLDER = DATA / "onnx" / "steps"
CELLS = {
    "lstm": lambda: nn.LSTMCell(4, 4),
    "lstm_without_bias": lambda: nn.LSTMCell(5, 4, bias=False),
    "gru": lambda: nn.GRUCell(4, 4),
    "relu": lambda: nn.RNNCell(4, 4, nonlinearity="relu"),
}


class OneStep(nn.Module):
    def __init__(self, cell, keep=1):
        super().__init__()
        self.cell, self.head, self.keep = cell, nn.Linear(cell.hidden_size, 2), keep

    def forward(self, x, *states):
        new = self.cell(x, states) if len(states) == 2 else [self.cell(x, *states)]
        return self.head(new[0]), *(new if self.keep == 1 else [self.keep * s for s in new])


def exported(model, path, dynamo=False):
    cell = model.cell
    states = [torch.rand(2, cell.hidden_size) for _ in range(2 if type(cell) is nn.LSTMCell else 1)]
    inputs = (torch.rand(2, cell.input_size), *states)
    torch.onnx.export(model.eval(), inputs, path, dynamo=dynamo, external_data=False)
    return path


def recording(cell):
    """A sequence, and what the cell makes of it step by step."""
    x, state, outputs = torch.rand(6, 2, cell.input_size), None, []
    for step in x:
        state = cell(step, state)
        outputs.append(state[0] if isinstance(state, tuple) else state)
    return {"x": x.numpy(), "y": torch.stack(outputs).detach().numpy()}


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
@pytest.mark.parametrize("name", CELLS)
def test_a_step_is_a_stack(name, exporter, tmp_path):
    if exporter == "dynamo":
        source, recorded = FOLDER / f"{name}.onnx", np.load(FOLDER / f"{name}.npz")
    else:
        cell = CELLS[name]()
        source, recorded = exported(OneStep(cell), tmp_path / "step.onnx"), recording(cell)
    checkpoint = cudnn_convert.load(source)
    assert_close(run_stack(checkpoint.stacks[0], recorded["x"]), recorded["y"])
    assert checkpoint.tensors.keys() == {"head.weight", "head.bias"}
    for destination in ("out.safetensors", "out.onnx"):
        assert len(cudnn_convert.convert(source, tmp_path / destination).stacks) == 1


def test_the_recorded_export(tmp_path):
    recorded = case("onnx/steps/streaming_cell")
    assert_recorded_outputs(recorded, recorded.entry, tmp_path)


def test_a_step_whose_state_is_changed_is_no_stack(tmp_path):
    source = exported(OneStep(nn.GRUCell(5, 4), keep=0.5), tmp_path / "step.onnx")
    with pytest.raises(Refused, match="only as one standard step"):
        cudnn_convert.convert(source, tmp_path / "out.safetensors")


def test_nothing_is_guessed_where_x_and_h_look_alike(tmp_path):
    # Without a bias, the exporter transposes the matrices and drops their names.
    source = exported(OneStep(nn.LSTMCell(4, 4, bias=False)), tmp_path / "step.onnx")
    with pytest.raises(Refused, match="does not show which is which"):
        cudnn_convert.convert(source, tmp_path / "out.safetensors")


if __name__ == "__main__":
    for name, make in CELLS.items():
        cell = make()
        exported(OneStep(cell), FOLDER / f"{name}.onnx", dynamo=True)
        np.savez(FOLDER / name, **recording(cell))
        model = onnx.load(FOLDER / f"{name}.onnx")
        for node in model.graph.node:
            del node.metadata_props[:]  # stack traces, with the paths of the machine
        onnx.save(model, FOLDER / f"{name}.onnx")
