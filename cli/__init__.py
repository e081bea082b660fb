"""The command line: options and rendering only."""

import os

# Before NumPy loads: our matrix products are small, and each further thread costs start-up time
# and a buffer that counts against a limit on memory.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
