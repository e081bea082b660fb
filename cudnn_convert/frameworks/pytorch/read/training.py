"""Tells the models in a training checkpoint from the tensors that only record the training."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from cudnn_convert.core.tensor import Tensor

KeyPath = tuple[str, ...]
"""The keys that lead from the top of a pickle to a value."""

_TRAINING_KEY = re.compile(r"state_dict|epoch|step|iter|optim|loss|lightning", re.IGNORECASE)
_ARGUMENTS = re.compile(r"(datamodule_)?(hyper_parameters|hparams)|args|config|cfg")
_BOOKKEEPING = re.compile(
    r"callbacks|loops|(.*_)?(optim|optimizer|scheduler|rng|random|history|metric|score|loss|losses|"
    r"acc|accuracy|accuracies)s?(_(states?|state_dict|history|list|log|values))?",
    re.IGNORECASE,
)
_HEAD = re.compile(r"(.*_)?(score|metric|loss)", re.IGNORECASE)
"""These name a number of the training, or a part of the model that has weights."""


def training_records(
    tensors: Mapping[KeyPath, Tensor], models: Collection[KeyPath], top_keys: Collection[str]
) -> list[KeyPath]:
    """Scores, random states and the like. Whatever may be a model's weights is not among them.

    `models` are the paths of modules, state dicts and parameters.
    """
    if () in models or not any(map(_TRAINING_KEY.search, top_keys)):
        return []
    in_model = {path for path in tensors if any(path[:n] in models for n in range(len(path) + 1))}
    weights = {tensors[path] for path in in_model if not _is_record(path)}
    if not weights:
        return []
    matrices = {tensor.shape for tensor in weights if tensor.ndim > 1}
    # Averaged weights may be a bare list, which only its shapes give away.
    copies = {path[:-1] for path, tensor in tensors.items() if tensor.shape in matrices}

    # A plain dict with a matrix in it holds weights, and so do the scalars beside that matrix.
    copies |= {
        path[:-1]
        for path, tensor in tensors.items()
        if tensor.ndim > 1 and (_HEAD.fullmatch(path[0]) or not _is_record(path))
    }

    def is_dropped(path: KeyPath, tensor: Tensor) -> bool:
        if path in in_model:  # a module among the arguments repeats part of the state dict
            return _is_record(path) and not _HEAD.fullmatch(path[0]) and tensor in weights
        if _ARGUMENTS.fullmatch(path[0]):
            return True
        if len(path) > 1 and path[:-1] in copies:
            return False
        return tensor.size <= 1 or _is_record(path)

    return [path for path, tensor in tensors.items() if is_dropped(path, tensor)]


def is_bookkeeping(key: str) -> bool:
    """Whether a key at the top of a checkpoint names the state of its training loop."""
    return bool(_BOOKKEEPING.fullmatch(key))


def _is_record(path: KeyPath) -> bool:
    return bool(_ARGUMENTS.fullmatch(path[0])) or is_bookkeeping(path[0])
