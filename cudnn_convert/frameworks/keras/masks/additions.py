"""Operations that a rewrite adds to a model, to compute masks and to correct results."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from cudnn_convert.frameworks.keras.file.model import Call, KerasLayer, KerasPort, rewire
from cudnn_convert.frameworks.keras.masks.formulas import Mask, TensorPlace
from cudnn_convert.frameworks.keras.rewrite.additions import Additions


class MaskAdditions(Additions):
    def __init__(self, model: KerasLayer) -> None:
        super().__init__(model)
        self._masks: dict[Mask, KerasPort | None] = {}

    def substitute(self, old: KerasPort, new: KerasPort) -> None:
        """The model's own layers and outputs get the new tensor in place of the old."""
        rewire(self._model, lambda port: new if port == old else port, except_in=self.layers)

    def with_mask(self, tensor: KerasPort, mask: KerasPort | None, dtype: str | None) -> KerasPort:
        """No operation passes a mask on, and a model puts the one that it gets on its input."""
        copy = self.operation("Copy", tensor)
        if mask is None:
            return copy
        carrier = self.layer("Sequential", Call([copy], {"mask": mask}))
        config = {"dtype": dtype} if dtype else {}
        carrier.layers = [KerasLayer("Identity", f"{carrier.name}_identity", config)]
        return KerasPort(carrier.name)

    def mask(self, mask: Mask, tensors: Mapping[TensorPlace, KerasPort]) -> KerasPort | None:
        """Computes a mask from the model's tensors; None if they do not give it."""
        if mask not in self._masks:
            self._masks[mask] = None if mask.operation == "Unknown" else self._mask(mask, tensors)
        return self._masks[mask]

    def _mask(self, mask: Mask, tensors: Mapping[TensorPlace, KerasPort]) -> KerasPort | None:
        def operand(value: Any) -> Any:
            if isinstance(value, Mask):
                return self.mask(value, tensors)
            return tensors.get(value) if isinstance(value, TensorPlace) else value

        first, *others = operands = [operand(value) for value in mask.operands]
        if None in operands:
            return None
        if mask.operation == "Any":
            return self.operation("Any", first, axis=-1, keepdims=False)
        if mask.operation == "Concatenate":
            return self.operation("Concatenate", others, axis=first)
        result: KerasPort = first
        for other in others:
            result = self.operation(mask.operation, result, other)
        return result
