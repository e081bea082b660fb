from dataclasses import replace

import numpy as np
import pytest

import cudnn_convert
from cudnn_convert import Refused
from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.export import Export
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.checks.readback import check_parameters
from cudnn_convert.frameworks.cntk.write.writer import write
from cudnn_convert.rnn.stack import Shape, Variant
from tests.cases import assert_close, assert_recorded_outputs, case, convertible
from tests.frameworks.cntk.recorded import arrays, model, run_as_onnx
from tests.frameworks.torch7.assembling import backward_first
from tests.modules import stack_of, torch_module

WITHOUT_PROJECTION = [c for c in convertible("raw") if not c.stacks[0].get("proj_size")]


@pytest.mark.parametrize("layout", ["gemm", "cudnn"])
@pytest.mark.parametrize("recorded", WITHOUT_PROJECTION, ids=str)
def test_a_written_stack_gives_the_recorded_output(recorded, layout, tmp_path):
    path = tmp_path / "out.cntk"
    cudnn_convert.convert(recorded.entry, path, facts=recorded.facts, layout=layout)
    report = assert_recorded_outputs(recorded, path, tmp_path, facts={})
    assert [stack.layout for stack in report.stacks] == [layout]


def test_variants_are_written_with_one_input_and_output_each(tmp_path):
    cudnn_convert.convert(model("variants"), tmp_path / "out.cntk", stacks_only=True)
    found = run_as_onnx(tmp_path / "out.cntk", tmp_path, arrays("variants", "x") * 4)
    for y, expected in zip(found, arrays("variants", "y"), strict=True):
        assert_close(y, expected)


def test_the_report_gives_cntks_equivalent(tmp_path):
    source = case("cntk/gemm_rnnstep").entry
    report = cudnn_convert.convert(source, tmp_path / "out.cntk", stacks_only=True)
    assert report.stacks[1].usage == "Recurrence(RNNStep(11, activation=C.relu), go_backwards=True)"


def test_the_cudnn_layout_has_no_projection(tmp_path):
    source = case("cntk/gemm_lstm_projection").entry
    with pytest.raises(Refused, match="projection"):
        cudnn_convert.convert(source, tmp_path / "out.cntk", stacks_only=True, layout="cudnn")


def test_a_clipped_cell_state_is_written_at_the_precision_of_the_stack(tmp_path):
    module = torch_module(Shape("lstm", 5, 7))
    stack = replace(stack_of(module), variant=Variant(cell_clip=0.1))
    export = Export(Checkpoint(tmp_path), [stack], {}, [])
    written = write(export, tmp_path / "out.cntk", Options(layout="gemm"))
    output = cudnn_convert.load(tmp_path / "out.cntk")
    check_parameters([stack], written, output)
    assert output.stacks[0].variant.cell_clip == float(np.float32(0.1))


def test_a_stack_whose_backward_direction_comes_first(tmp_path):
    source, x, y = backward_first(tmp_path)
    cudnn_convert.convert(source, tmp_path / "out.cntk")
    (found,) = run_as_onnx(tmp_path / "out.cntk", tmp_path, [x.swapaxes(0, 1)])
    assert_close(found.swapaxes(0, 1), y)
