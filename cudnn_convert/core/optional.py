"""Imports of the packages that only an extra installs."""

from __future__ import annotations

import importlib
from types import ModuleType

from cudnn_convert.errors import EnvironmentFault

_REQUIREMENTS = {
    "torch": "'torch>=2.10'",
    "tensorflow": "tensorflow",
    "keras": "tensorflow",
    "onnxruntime": "onnxruntime",
}


def require(package: str, purpose: str) -> ModuleType:
    """Imports an optional package, or says how to install it."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise EnvironmentFault(
            f"{purpose} needs the package {package} ({error}). "
            f"Install it with: python -m pip install {_REQUIREMENTS[package]}"
        ) from error
