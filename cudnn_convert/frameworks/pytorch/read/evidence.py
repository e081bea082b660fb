"""What a file says about its stacks besides their tensors."""

from __future__ import annotations

from dataclasses import dataclass, field

from cudnn_convert.frameworks.pytorch.file.metadata import Described

ROOT_NAME = "rnn"
"""For a stack whose tensors have no prefix."""


@dataclass
class Evidence:
    described: dict[str, Described] = field(default_factory=dict)
    """By the stack's prefix: what our metadata or a pickled module says."""
    own_code: dict[str, str] = field(default_factory=dict)
    """By a module's path: what it runs unless that is torch.nn's cell, as "the class net.Mine"."""
    modules: list[str] = field(default_factory=list)
    """The paths of all modules, also of those without tensors."""
    spectral_dims: dict[str, int] = field(default_factory=dict)
    """The `dim` of a pickled module's spectral norm, by the weight's name."""
    lone_matrices: dict[str, str] = field(default_factory=dict)
    """By a pickled module's path, "embedding" or "linear", which one matrix does not show."""
