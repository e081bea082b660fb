"""Moves the optimizer's slots of a stack's variables as those variables are moved."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from itertools import chain

from cudnn_convert.checkpoint.export import Written
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.core.arrays import identical
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.keras.read.cells import (
    bias_step_note,
    shared_bias_slots,
    slots_in_layout,
)
from cudnn_convert.frameworks.tensorflow.file import cell_variables, objects
from cudnn_convert.frameworks.tensorflow.file.document import TensorFlowFile
from cudnn_convert.frameworks.tensorflow.file.training_state import SlotName, slot_of
from cudnn_convert.frameworks.tensorflow.read.context import sites_of
from cudnn_convert.rnn.packed import pack, packed_size, unpack
from cudnn_convert.rnn.stack import BufferShape, Layers, Stack


class Slots:
    """A checkpoint's training state, by the variable that it belongs to."""

    def __init__(self, document: TensorFlowFile, options: Options) -> None:
        assert document.bundle
        self._tensors, self._options = document.bundle.tensors, options
        self.moved: set[str] = set()
        """The keys of the slots that `of_named_stack` gave new names."""
        self._of: dict[str, dict[SlotName, str]] = {key: {} for key in document.keys.values()}
        self._unowned = []
        by_key = {key.removesuffix(objects.VALUE): key for key in self._of}
        # From TensorFlow 2.11 on, a slot's key is a number, and only its label names its variable.
        labels = document.objects.labels if document.objects else {}
        counts = Counter(labels.get(key) for key in self._of)
        by_label = {labels[k]: k for k in self._of if labels.get(k) and counts[labels[k]] == 1}
        for key in document.training:
            for name, variables in ((key, by_key), (labels.get(key, ""), by_label)):
                found = slot_of(name, variables)
                if found and self._of[variables[found[0]]].setdefault(found[1], key) == key:
                    break
            else:
                self._unowned.append(key)

    def outdated_by(self, stack: Stack) -> set[str]:
        """The slots of its variables, and whatever may be one by its shape."""
        keys = [key for key in sites_of(stack).keys if key in self._of]
        shapes = {self._tensors[key].shape for key in keys}
        doubtful = {key for key in self._unowned if self._tensors[key].shape in shapes}
        return doubtful | {slot for key in keys for slot in self._of[key].values()}

    def of_keras_layer(self, stack: Stack) -> dict[str, Tensor]:
        """They keep their keys, as the variables do."""
        layout = self._options.layout
        assert layout
        moved: dict[str, Tensor] = {}
        for keys in sites_of(stack).keras:
            for name, slots in self._complete(keys).items():
                tensors = [self._tensors[slot] for slot in slots]
                new = slots_in_layout(
                    stack.cell, tensors, layout, averages_weights=_averages_weights(name)
                )
                moved |= dict(zip(slots, new, strict=True))
        return moved

    def of_named_stack(
        self, stack: Stack, variables: list[str], written: Written
    ) -> dict[str, Tensor]:
        """The slots of its new `variables`."""
        keys, options = sites_of(stack).keys, self._options
        if stack.layout == "cudnn":  # an optimizer trains the buffer, and not its canonical copy
            keys = tuple(key for key in keys if key.endswith(cell_variables.OPAQUE)) or keys
        complete = self._complete(keys)
        if not complete or not _lies_as_named(stack, {key: self._tensors[key] for key in keys}):
            return {}
        moved: dict[str, Tensor] = {}
        for name, slots in complete.items():
            by_variable = {key: self._tensors[slot] for key, slot in zip(keys, slots, strict=True)}
            layers = _as_layers(stack, by_variable)
            # The average of a bias would need the forget bias that went into or out of it.
            is_unshifted = stack.layout == "cudnn" and not options.target_forget_bias
            if layers is None or (_averages_weights(name) and not is_unshifted):
                continue
            if stack.layout != options.layout and not _averages_weights(name):
                layers = _with_shared_biases(stack, layers, summed=options.layout == "gemm")
            slot = replace(stack, layers=layers)
            if options.layout == "cudnn":
                new = {variables[-1]: pack(slot)}
            else:
                stored = cell_variables.store_stack(slot, "")
                new = dict(zip(variables, stored.values(), strict=True))
            moved |= {f"{name[0]}{key}{name[1]}": tensor for key, tensor in new.items()}
            self.moved.update(slots)
        if moved and options.layout and stack.layout != options.layout:
            written.notes.append(bias_step_note(stack.name, options.layout))
        return moved

    def _complete(self, keys: tuple[str, ...]) -> dict[SlotName, list[str]]:
        """The slots that all these variables have, each in its variable's shape."""
        owned = [self._of.get(key, {}) for key in keys]
        return {
            name: [slots[name] for slots in owned]
            for name in owned[0]
            if all(
                name in slots and self._tensors[slots[name]].shape == self._tensors[key].shape
                for key, slots in zip(keys, owned, strict=True)
            )
        }


def _averages_weights(name: SlotName) -> bool:
    """A moving average holds weights. Every other slot holds gradients or steps."""
    return "average" in "".join(name).lower() and "gradient" not in "".join(name)


def _lies_as_named(stack: Stack, variables: dict[str, Tensor]) -> bool:
    """A graph may give its variables other roles than their names say. Then slots cannot follow."""
    try:
        layers = _as_layers(stack, variables) or ()
    except Refused:
        return False
    pairs = zip(chain(*layers), chain(*stack.layers), strict=False)
    # Beside a canonical copy that differs, a buffer is still in cuDNN's order.
    return stack.layout == "cudnn" or all(identical(a.r.load(), b.r.load()) for a, b in pairs)


def _as_layers(stack: Stack, slots: dict[str, Tensor]) -> Layers | None:
    """Reads slots, by their variables' keys, as the stack was read from those variables."""
    if stack.layout == "cudnn":
        shape, (buffer, *others) = BufferShape.of(stack.shape), slots.values()
        is_plain = stack.buffer_shape in (None, shape) and buffer.size == packed_size(shape)
        return unpack(stack.name, buffer, shape).layers if is_plain and not others else None
    cells = sorted(cell_variables.find_cells(slots), key=lambda c: list(slots).index(c.names[0]))
    ways = stack.shape.directions
    if len(cells) != stack.shape.num_layers * ways:
        return None
    weights = tuple(cell_variables.read_cell(cell, slots, 0.0) for cell in cells)
    return tuple(weights[start : start + ways] for start in range(0, len(weights), ways))


def _with_shared_biases(stack: Stack, layers: Layers, summed: bool) -> Layers:
    """A GRU's candidate keeps its two biases in both layouts."""
    rows = stack.shape.gate_rows - (stack.shape.hidden_size if stack.cell == "gru" else 0)
    return tuple(tuple(shared_bias_slots(c, rows, summed=summed) for c in row) for row in layers)
