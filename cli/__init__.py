"""The command line: options and rendering only."""

import gc
import os

# Before NumPy loads: our matrix products are small, and each further thread costs start-up time
# and a buffer that counts against a limit on memory.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# A parsed graph is many small objects that all stay alive, which the collector would walk often.
gc.set_threshold(100_000)
