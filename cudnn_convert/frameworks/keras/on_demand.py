"""The modules that an ordinary Keras 2 file does not need. Each is imported at its first use.

A small job is mostly imports. So the reader and the rewriter test whether a file needs one of
these, and then reach it as `on_demand.backends.adapt_theano(...)`.
"""

# mypy: implicit-reexport
# ruff: noqa: F401

import importlib
from typing import TYPE_CHECKING

_MODULES = {
    "backends": "file.backends",
    "keras1_config": "file.keras1.config",
    "keras1_weights": "file.keras1.weights",
    "pickled": "file.pickled",
    "store": "file.store",
    "mask_flow": "masks.flow",
    "mask_releases": "masks.releases",
    "discover": "read.discover",
    "evidence": "read.evidence",
    "records": "read.records",
    "shards": "read.shards",
    "sizes": "read.sizes",
    "code_layers": "rewrite.code_layers",
    "training": "training.settings",
}

if TYPE_CHECKING:
    from cudnn_convert.frameworks.keras.file import backends, pickled, store
    from cudnn_convert.frameworks.keras.file.keras1 import config as keras1_config
    from cudnn_convert.frameworks.keras.file.keras1 import weights as keras1_weights
    from cudnn_convert.frameworks.keras.masks import flow as mask_flow
    from cudnn_convert.frameworks.keras.masks import releases as mask_releases
    from cudnn_convert.frameworks.keras.read import discover, evidence, records, shards, sizes
    from cudnn_convert.frameworks.keras.rewrite import code_layers
    from cudnn_convert.frameworks.keras.training import settings as training
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(name)
        return importlib.import_module(f"{__package__}.{_MODULES[name]}")
