"""What the jobs share: a source that may be packed, and a report that ends well or in an error."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from cudnn_convert.checkpoint.report import Report
from cudnn_convert.core.notes import Note
from cudnn_convert.errors import ConvertError
from cudnn_convert.frameworks.locating import Located, located


@contextmanager
def source_of(
    report: Report,
    path: Path,
    format_name: str | None,
    member: str | None = None,
    ignored: Collection[Path] = (),
) -> Iterator[Located]:
    """Locates the checkpoint. An error goes into the report. Neither names a temporary folder."""
    source = Located(path, path)
    try:
        with located(path, format_name, member, ignored) as source:
            advice = "unpack the outer one" if source.unpacked else "name it as the source"
            message = f"this archive was not opened; to convert what it holds, {advice}"
            report.notes += [Note("caution", str(path), message) for path in source.unopened]
            yield source
    except ConvertError as error:
        error.args = (source.for_user(str(error)),)
        report.fail(error)
        raise
    finally:
        report.reword(source.for_user)
