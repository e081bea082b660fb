import gc
import os

import pytest

from cudnn_convert.containers.watchdog import watched


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_the_child_frees_none_of_the_parents_garbage():
    """An onnxruntime session among it would hang the child."""
    freed = []

    class Session:
        def __del__(self):
            freed.append(os.getpid())

    def job(allow):
        kept = [[] for _ in range(500_000)]  # enough to start the collector
        return len(kept), freed

    gc.collect()
    cycle = [Session()]
    cycle.append(cycle)
    del cycle
    assert watched("model.h5", job) in [(500_000, []), (500_000, [os.getpid()])]
    assert gc.isenabled()
