"""An ordinary file of Keras 2 loads none of the code for the other files."""

import subprocess
import sys

from cudnn_convert.frameworks.keras import on_demand
from tests.cases import case

SCRIPT = """
import sys, cudnn_convert
cudnn_convert.inspect(sys.argv[1])
cudnn_convert.convert(sys.argv[1], "cpu.h5")
print(*sys.modules)
"""


def test_no_module_on_demand_is_imported(tmp_path):
    words = [sys.executable, "-c", SCRIPT, case("keras/cudnn_lstm_model").entry]
    run = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = set(run.stdout.split())
    assert on_demand.__name__ in imported
    assert not imported & {getattr(on_demand, name).__name__ for name in on_demand._MODULES}
