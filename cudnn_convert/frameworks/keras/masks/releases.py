"""Takes a model's masks from the release of Keras that wrote it to today's."""

from __future__ import annotations

from collections.abc import Iterator

from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.core.notes import Note
from cudnn_convert.errors import UsageError
from cudnn_convert.frameworks.keras.file.model import KerasFile, KerasLayer
from cudnn_convert.frameworks.keras.masks import calls, padded_steps
from cudnn_convert.frameworks.keras.masks.custom_layers import refuse_own_masks
from cudnn_convert.frameworks.keras.masks.empty_rows import keep_masked_rows
from cudnn_convert.frameworks.keras.masks.flow import ENDS_MASKS, UNITES_MASKS, MaskFlow


def differ_in_keras_3(model: KerasLayer) -> bool:
    """Whether a model of Keras 2 gets other masks in a release that loads our outputs."""
    return calls.masks_change(model, since=UNITES_MASKS)


def depend_on_release(document: KerasFile) -> bool:
    """Whether any later Keras may compute something else with this very file of Keras 2."""
    changed = calls.masks_change(document.model, since=(3, 0))
    return changed or padded_steps.padded_steps_may_change(document)


class SourceMasks:
    """Made before the layers are adapted. `restore` then gives each the mask that it had."""

    def __init__(self, document: KerasFile, major: int, facts: Facts) -> None:
        _ask_release(document, facts)
        refuse_own_masks(document, major, facts)
        self._document, self._major = document, major
        self.flow = MaskFlow.of(document.model, document.release)
        self._repeating = padded_steps.repeating_layers(document, self.flow, facts)

    def restore(self) -> Iterator[Note]:
        document, flow, major = self._document, self.flow, self._major
        yield from padded_steps.keep_padded_steps(document, flow, self._repeating, major)
        yield from keep_masked_rows(document.model, flow, major)
        yield from calls.keep_masks(document.model, flow, major)


def _ask_release(document: KerasFile, facts: Facts) -> None:
    """The `to_json` of Keras 3 names no version. It is asked for if the masks depend on it."""
    if document.version != "3":
        return
    first = MaskFlow.of(document.model, UNITES_MASKS)
    others = (MaskFlow.of(document.model, at, first.formulas) for at in ((3, 0), ENDS_MASKS))
    if any(map(first.disagreements, others)):
        found_in = "keras.__version__ where the model was saved, whose rules for masks count"
        version = facts.about("").ask("keras_version", ("3.15", "3.16", "3.3"), found_in)
        if not version.startswith("3."):
            raise UsageError(f"keras_version={version} contradicts the file, of Keras 3")
        document.version = version
