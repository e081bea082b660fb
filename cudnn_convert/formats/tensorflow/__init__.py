"""TensorFlow: checkpoints, frozen graphs and SavedModels."""

from __future__ import annotations

from cudnn_convert.containers.probe import Probe


def recognise(probe: Probe) -> str | None:
    return "tensorflow" if (probe.path / "saved_model.pb").is_file() else None
