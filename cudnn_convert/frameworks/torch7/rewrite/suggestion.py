"""Whether `inspect` can suggest a rewrite."""

from __future__ import annotations

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.core.notes import Note
from cudnn_convert.errors import ConvertError, reading
from cudnn_convert.frameworks.torch7.read.document import Torch7File
from cudnn_convert.frameworks.torch7.rewrite import to_cpu


def has_cpu_classes(checkpoint: Checkpoint) -> bool:
    """Torch7 has cudnn classes that nothing replaces. Planning the rewrite finds them."""

    try:
        with reading(checkpoint.path):
            to_cpu.plan(checkpoint.parsed(Torch7File), None)
    except ConvertError as error:
        checkpoint.notes.append(Note("caution", "", f"it cannot be rewritten for a CPU: {error}"))
        return False
    return True
