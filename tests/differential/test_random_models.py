"""Random Keras models are converted exactly or refused. `__main__.py` runs many more."""

import warnings

import pytest

from tests.differential.judge import FAULTS, TARGETS, judge, save
from tests.differential.models import random_sample


@pytest.mark.parametrize("seed", range(30))
def test_right_or_refused(seed, tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        sample = random_sample(seed)
        source = save(sample, tmp_path)
        verdicts = {target: judge(sample, source, target) for target in TARGETS}
    faults = {target: verdict for target, verdict in verdicts.items() if verdict.kind in FAULTS}
    assert faults == {}, "\n".join(sample.recipe)
    for target in ("onnx", "py"):
        assert verdicts[target].kind == "right", verdicts[target].detail
