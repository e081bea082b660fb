"""Computes the recurrent weights that torch.nn.utils stores in parts, as evaluation mode does."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.core.arrays import FLOAT64, Array, cast, is_float
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.pytorch.read.evidence import ROOT_NAME, Evidence

_WRAPPED = re.compile(
    r"(?P<module>(?:.*?\.)??)(?:parametrizations\.)?"
    r"(?P<weight>(?:weight_(?:ih|hh|hr)|bias_(?:ih|hh))(?:_l\d+(?:_reverse)?)?)"
    r"(?:(?:_g|_v|_u|_orig|_mask|_raw)+|\.original[01]?(?:_orig)?)",
    re.DOTALL,
)
_TORCHS_PARAMETRIZATIONS = {
    f"the class torch.nn.utils.parametrizations.{name}" for name in ("_WeightNorm", "_SpectralNorm")
}
_MOST_WRAPPERS = 3
"""Around one weight, such as pruning of a weight norm's direction."""


@dataclass(frozen=True)
class _Effective:
    tensor: Tensor
    parts: tuple[str, ...]
    wrappers: tuple[str, ...] = ()


class Unwrapper:
    """Replaces the parts in `tensors`. Those of a wrapper that it does not know stay there."""

    def __init__(self, tensors: dict[str, Tensor], evidence: Evidence, facts: Facts) -> None:
        """`evidence.modules` loses the paths of the parametrizations that are computed."""
        self._tensors, self._evidence, self._facts = tensors, evidence, facts
        self._computed: dict[object, Tensor] = {}

    def unwrap_all(self) -> list[Note]:
        matches = filter(None, map(_WRAPPED.fullmatch, self._tensors))
        notes = []
        for module, weight in dict.fromkeys((m["module"], m["weight"]) for m in matches):
            holder = f"{module}parametrizations.{weight}"
            found = self._parametrized(module, weight) or self._hooked(module, weight)
            if not found:
                continue
            for part in found.parts:
                del self._tensors[part]
            is_dropped = "weight drop" in found.wrappers
            name = self._place_of(module, weight) if is_dropped else module + weight
            message = f"{' and '.join(found.wrappers)}: computed from {listed(found.parts)}"
            if self._tensors.get(name):
                message += "; the stored copy is discarded"
            self._tensors[name] = found.tensor
            inner = (f"{module}parametrizations", holder, f"{holder}.0")
            self._evidence.modules = [path for path in self._evidence.modules if path not in inner]
            notes.append(Note("merged", name, message))
        return notes

    def _place_of(self, module: str, weight: str) -> str:
        """fastai keeps the true matrix on its wrapper, one level above the stack."""
        inner = f"{module}module."
        is_wrapper = any(f"{inner}weight_ih_l0{end}" in self._tensors for end in ("", "_raw"))
        return f"{inner if is_wrapper else module}{weight}"

    def _stored(self, module: str, leaf: str, depth: int) -> _Effective | None:
        name = module + leaf
        if name in self._tensors:
            tensor = self._tensors[name]
            return _Effective(tensor, (name,)) if tensor.size else None
        return self._hooked(module, leaf, depth) if depth < _MOST_WRAPPERS else None

    def _hooked(self, module: str, leaf: str, depth: int = 0) -> _Effective | None:
        def part(ending: str) -> _Effective | None:
            return self._stored(module, leaf + ending, depth + 1)

        if raw := part("_raw"):
            return _Effective(raw.tensor, raw.parts, (*raw.wrappers, "weight drop"))
        original, v = part("_orig"), part("_v")
        if module + leaf in self._tensors:
            # PyTorch 0.4's spectral norm stored its result, and no v.
            if original and (u := part("_u")) and not v:
                parts = (module + leaf, *original.parts, *u.parts)
                return _Effective(self._tensors[module + leaf], parts, ("spectral norm",))
            return None
        if original and (mask := part("_mask")):
            fits = mask.tensor.shape == original.tensor.shape
            return self._compute("pruning", np.multiply, original, mask) if fits else None
        if original and v and (u := part("_u")):
            return self._spectral_norm(module, leaf, original, u, v)
        return self._weight_norm(v, g) if v and (g := part("_g")) else None

    def _parametrized(self, module: str, weight: str) -> _Effective | None:
        holder = f"parametrizations.{weight}."
        start = module + holder
        # A compiled module names the class. A state dict has only names and shapes to show it.
        own_code = self._evidence.own_code.get(f"{start}0")
        if own_code and own_code not in _TORCHS_PARAMETRIZATIONS:
            return None
        original, g, v, left, right = (
            self._stored(module, holder + leaf, 1)
            for leaf in ("original", "original0", "original1", "0._u", "0._v")
        )
        if g and v:
            found = self._weight_norm(v, g)
        elif original and left and right:
            found = self._spectral_norm(module, weight, original, left, right)
        else:
            return None
        # Anything more there belongs to a further parametrization.
        names = (*self._tensors, *self._evidence.modules, *self._evidence.own_code)
        inside = {name for name in names if name.startswith(start)}
        return found if found and inside <= {*found.parts, f"{start}0"} else None

    def _weight_norm(self, v: _Effective, g: _Effective) -> _Effective | None:
        """g is one number, or has one for each position on a single axis of v."""
        shape = v.tensor.shape
        axes = range(len(shape))
        along_one_axis = [tuple(shape[i] if i == dim else 1 for i in axes) for dim in axes]
        if g.tensor.shape not in ((), *along_one_axis):
            return None
        return self._compute("weight norm", _weight_normed, v, g)

    def _spectral_norm(
        self, module: str, leaf: str, original: _Effective, u: _Effective, v: _Effective
    ) -> _Effective | None:
        shape, lengths = original.tensor.shape, u.tensor.shape + v.tensor.shape
        dims = [dim for dim, fit in enumerate((shape, shape[::-1])) if fit == lengths]
        if len(shape) != 2 or not dims:
            return None
        dim = dims[0] if len(dims) == 1 else self._evidence.spectral_dims.get(module + leaf)
        if dim is None:
            dim = _shown_dim(original.tensor, u.tensor, v.tensor)
        if dim is None:
            about = self._facts.about(module.removesuffix(".") or ROOT_NAME)
            dim = about.ask("spectral_dim", (0, 1), "the dim argument of spectral_norm")
        rows, columns = (v, u) if dim else (u, v)
        return self._compute("spectral norm", _spectral_normed, original, rows, columns)

    def _compute(
        self, wrapper: str, function: Callable[..., Array], *operands: _Effective
    ) -> _Effective | None:
        """The result has the shape and type of the first operand."""
        tensors = [operand.tensor for operand in operands]
        first = tensors[0]
        if not is_float(first.dtype):
            return None

        def load() -> Array:
            with np.errstate(all="ignore"):
                return cast(function(*(t.load().astype(FLOAT64) for t in tensors)), first.dtype)

        # Stacks that share the parts share the result.
        made = self._computed.setdefault(
            (wrapper, *tensors), Tensor(first.dtype, first.shape, load)
        )
        parts = tuple(name for operand in operands for name in operand.parts)
        inner = (name for operand in operands for name in operand.wrappers)
        return _Effective(made, parts, tuple(dict.fromkeys([*inner, wrapper])))


def _weight_normed(v: Array, g: Array) -> Array:
    """The norm is taken over the axes along which there is only one g."""
    axes = tuple(axis for axis in range(v.ndim) if not g.ndim or g.shape[axis] == 1)
    result: Array = v * (g / np.sqrt(np.square(v).sum(axes, keepdims=True)))
    return result


def _spectral_normed(matrix: Array, rows: Array, columns: Array) -> Array:
    result: Array = matrix / (rows @ matrix @ columns)
    return result


def _shown_dim(matrix: Tensor, u: Tensor, v: Tensor) -> int | None:
    """A square matrix fits either way round, but power iteration leaves u parallel to W v."""
    w, left, right = (tensor.load().astype(FLOAT64) for tensor in (matrix, u, v))
    if left.size < 4:  # such short vectors are parallel by chance
        return None
    with np.errstate(all="ignore"):
        images = (w @ right, w.T @ right)
        cosines = [left @ x / (np.linalg.norm(left) * np.linalg.norm(x)) for x in images]
    return int(np.argmax(cosines)) if max(cosines) > 0.999 and min(cosines) < 0.99 else None
