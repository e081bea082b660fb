"""detect -> read -> remap -> write -> read back and compare -> publish"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.export import Written
from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.checkpoint.format import Format
from cudnn_convert.checkpoint.open_facts import needed_facts, refuse_open
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.checkpoint.report import FileReport, Report
from cudnn_convert.checkpoint.settings import Setting
from cudnn_convert.checks.readback import check_parameters, read_back
from cudnn_convert.containers.publish import refuse_existing, staged
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.errors import CheckFailed, EnvironmentFault, Refused, UsageError
from cudnn_convert.frameworks import FORMATS, REFERENCE
from cudnn_convert.frameworks.detect import source_format
from cudnn_convert.frameworks.loading import fact_notes, load_checkpoint
from cudnn_convert.frameworks.locating import Located
from cudnn_convert.jobs.command_line import convert_command
from cudnn_convert.jobs.destinations import output_name
from cudnn_convert.jobs.flags import checked_options
from cudnn_convert.jobs.sources import source_of
from cudnn_convert.jobs.target import target_format
from cudnn_convert.jobs.unchanged import copy_checkpoint, is_copy, needs_nothing
from cudnn_convert.rnn.stack import Stack

if TYPE_CHECKING:
    from cudnn_convert.checkpoint.builder import Builder

Mode = Literal["rewrite", "export", "model"]


def convert(source: Path, destination: Path, options: Options) -> Report:
    """Raises a `ConvertError` that carries the report so far."""
    report = Report(FileReport(str(source)), FileReport(str(destination)))
    outputs = [destination.parent.resolve()] if options.makes_folder else []
    with source_of(report, source, options.source_format, options.member, outputs) as found:
        try:
            with np.errstate(all="ignore"):  # NaN and infinite weights are converted like any other
                _convert(found, destination, options, report)
        except OSError as error:  # reading and writing report their own; this is a look at DST
            raise EnvironmentFault(f"cannot write {destination}: {error.strerror}") from error
    return report


def _convert(found: Located, destination: Path, given: Options, report: Report) -> None:
    if destination.name in ("", ".."):
        raise UsageError(f"{destination} is a folder; name the output, or use --out-dir")
    path = found.path
    origin = source_format(path, given.source_format)
    if found.unpacked and given.makes_folder:  # only now is it known what the archive holds
        target = FORMATS[given.to or origin.name]
        name = path if found.name == path.name else Path(found.name)
        destination = destination.with_name(output_name(name, origin, target))
    else:
        target = target_format(destination, given.to, origin, path)
    report.source.format = origin.name
    report.target = FileReport(str(destination), target.name)
    options = replace(checked_options(given, origin, target), destination=destination)
    refuse_existing(destination, options.force)

    options.progress("reading")
    source = _read(path, origin, options)
    report.describe(source)
    if options.inputs:
        report.checked.append("outputs")
    if needs_nothing(source, options):
        _refuse_warnings(report, options)
        options.progress("publishing")
        copy = destination.with_name(found.name)
        if files := copy_checkpoint(source, copy, options):
            report.target = FileReport(str(copy), origin.name, files=list(map(str, files)))
            report.status, report.mode = "unchanged", "rewrite"
            return
    report.mode = mode = _mode(source, target, options)

    shown = destination.parent if found.unpacked and given.makes_folder else destination

    def refuse_open_facts() -> None:
        can_stay_open = target.can_stay_open if mode == "export" else ()
        needed = needed_facts(source, can_stay_open, options.stacks)
        report.open_facts = list(dict.fromkeys([*report.open_facts, *needed]))
        refuse_open(source, needed, partial(convert_command, found.named, shown, given))

    # Only the writer of a whole model knows which facts it needs, so that one goes first.
    if source.buffers or (mode == "export" and not source.refusals):
        refuse_open_facts()
        _refuse_warnings(report, options)

    with staged(destination) as staging:
        with staging.syncing():
            options.progress("writing")
            try:
                stacks, written = _write(mode, source, target, staging.path, options)
            except Refused:
                if not source.refusals:
                    refuse_open_facts()  # a placeholder may be all that the writer refused
                raise
            _record(report, source, written, options)
            refuse_open_facts()
            _refuse_warnings(report, options)
            staging.check(written.obsolete, options.force)

            if options.verify or options.runtime:
                options.progress("checking")
                _check(mode, source, stacks, written, staging.path, options, report)

        options.progress("publishing")
        files = staging.files()
        if is_copy(source, staging.path):
            report.status = "unchanged"
        staging.publish(written.obsolete, options.force)
        report.target.files = [str(file) for file in files]


def _read(path: Path, origin: Format, options: Options) -> Checkpoint:
    """The source, with the open facts that its recordings decide."""

    def read(evidence: Mapping[Setting, str], assume_defaults: bool = False) -> Checkpoint:
        facts = Facts(options.settings, options.architecture, assume_defaults, evidence)
        return load_checkpoint(path, origin.name, facts)

    if not (options.inputs or options.expect):
        return read({}, options.assume_defaults)
    from cudnn_convert.checks.verify.identify import identify

    return read(identify(read, options), options.assume_defaults)


def _mode(source: Checkpoint, target: Format, options: Options) -> Mode:
    if not target.is_written:
        raise UsageError(
            f"{target.name} is only read: give the output an extension such as .safetensors, "
            "or name another format with --to"
        )
    if options.stacks_only:
        return "export"
    mode: Mode = "export"
    origin = FORMATS[source.format]
    if target.rewrites and target.same_family(origin) and not options.streaming:
        mode = "rewrite"
    elif target.parts.write_model and source.has_graph and origin.parts.read_model:
        mode = "model"
    if options.renames and mode != "export":
        raise UsageError("--rename applies to exports of weights; a whole model keeps its names")
    return mode


def _write(
    mode: Mode, source: Checkpoint, target: Format, path: Path, options: Options
) -> tuple[Sequence[Stack], Written]:
    """Returns the stacks as they were handed to the writer, and the writer's account."""
    if mode == "export":
        from cudnn_convert.jobs.remap import prepare_export

        export = prepare_export(source, target, options)
        if target.parts.write_model:
            from cudnn_convert.jobs.whole_model import write_stacks

            written = write_stacks(export, target, path, options)
        else:
            written = target.writer().write(export, path, options)
        written.notes[:0] = export.notes
        return export.stacks, written
    if options.dtype is not None:
        source = replace(source, stacks=[replace(s, dtype=options.dtype) for s in source.stacks])
    if mode == "rewrite":
        return source.stacks, target.rewriter().rewrite(source, path, options)
    from cudnn_convert.jobs.whole_model import write_model

    return source.stacks, write_model(source, target, path, options)


def _record(report: Report, source: Checkpoint, written: Written, options: Options) -> None:
    entries = {entry.name: entry for entry in report.stacks}
    for stack, placed in zip(source.chosen_stacks(options.stacks), written.stacks, strict=True):
        entries[stack.name].target_name = placed.target_name
        entries[stack.name].usage = placed.usage or None
    report.modules = written.modules
    if written.graph and written.graph.states:
        from cudnn_convert.jobs.chunk_loop import chunk_loop, state_reports

        report.states = state_reports(written.graph)
        report.chunk_loop = chunk_loop(
            written.graph, FORMATS[options.to or ""], options.destination
        )
    report.notes = list(
        dict.fromkeys([*fact_notes(source, final=True), *report.notes, *written.notes])
    )


def _refuse_warnings(report: Report, options: Options) -> None:
    doubts = [str(note) for note in report.notes if note.fails_strict]
    if options.strict and doubts:
        raise Refused(f"--strict allows no warning: {listed(doubts, 3)}")


def _check(
    mode: Mode,
    source: Checkpoint,
    stacks: Sequence[Stack],
    written: Written,
    path: Path,
    options: Options,
    report: Report,
) -> None:
    target = FORMATS[options.to or source.format]
    told = [*options.settings, *source.facts.evidence] if mode == "rewrite" else []
    output = read_back(target, path, stacks, written, told)
    if options.verify:
        check_parameters(stacks, written, output)
        report.checked.append("parameters")
    if options.verify and mode == "rewrite":
        if options.layout == "gemm" and output.needs_cudnn:
            left = output.gpu_only or [s.name for s in output.stacks if s.layout == "cudnn"]
            raise CheckFailed(f"the output still needs cuDNN: {listed(left)}")
        target.rewriter().check_structure(source, output, options)
        report.checked.append("structure")
    if written.was_run:
        report.checked.append("runtime")
    # Bare stacks in the reference format were compared cell by cell, and hold nothing else.
    if written.graph and (mode == "model" or report.states or target is not REFERENCE):
        _run_whole_model(written.graph, target, path, options, report)
    if options.runtime and (target.parts.run or not written.graph):
        from cudnn_convert.checks.runtime import check_runtime

        options.progress("running")
        is_bare = mode == "export" and not report.states
        if check_runtime(stacks, written, output, report.notes, exported=is_bare):
            report.checked = list(dict.fromkeys([*report.checked, "runtime"]))


def _run_whole_model(
    graph: Builder, target: Format, path: Path, options: Options, report: Report
) -> None:
    from cudnn_convert.checkpoint.library import NotRunnable
    from cudnn_convert.checks.whole_model import check_whole_model

    options.progress("running")
    try:
        check_whole_model(graph, target, path, report.checked)
    except NotRunnable as reason:
        if options.runtime:
            raise EnvironmentFault(f"--runtime: {reason}") from None
        report.notes.append(Note("hint", "", str(reason)))
