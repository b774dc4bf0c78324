"""`exportgate merge`: one report from those of the shards."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from exportgate.core.errors import MatrixError
from exportgate.reports.cell import Report, Shard
from exportgate.reports.report_json import read_report
from exportgate.reports.writing import remove_reports
from exportgate.verdict.decision import EXIT_FAILED, EXIT_NOT_PROVEN, EXIT_OK, exit_code


def merge(paths: Sequence[Path], output: Path) -> Report:
    """A path that is not there is a shard that is missing. A folder is searched, but not for the merged report."""
    reports = _read_shards(paths, output)
    first = next(iter(reports.values()))
    for report in reports.values():
        _require_one_run(first, report)
    order = {cell_id: place for place, cell_id in enumerate(_shard(first).cells)}
    cells = [cell for report in reports.values() for cell in report.cells]
    cells.sort(key=lambda cell: order.get(cell.id, len(order)))
    left_out = {cell_id: why for report in reports.values() for cell_id, why in report.left_out.items()}
    faults = list(_faults(reports, {*(cell.id for cell in cells), *left_out}))
    remarks = dict.fromkeys(remark for report in reports.values() for remark in report.problems)
    code = EXIT_FAILED if faults else exit_code([cell.verdict for cell in cells])
    if code == EXIT_OK and any(map(_doubts_its_own_cells, reports.values())):
        code = EXIT_NOT_PROVEN
    problems = [*faults, *remarks]
    return replace(
        first, exit_code=code, cells=cells, left_out=left_out, problems=problems, shard=None, merged=len(reports)
    )


def _shard(report: Report) -> Shard:
    assert report.shard
    return report.shard


def _doubts_its_own_cells(report: Report) -> bool:
    """Return whether a shard ended as not proven though its cells do not show why, as a later release's may."""
    return report.exit_code == EXIT_NOT_PROVEN and exit_code([cell.verdict for cell in report.cells]) == EXIT_OK


def _read_shards(paths: Sequence[Path], output: Path) -> dict[int, Report]:
    files = {file.resolve() for path in paths for file in ([path] if path.is_file() else path.rglob("report.json"))}
    with contextlib.suppress(MatrixError):
        # If this merge is refused, an earlier verdict must not pass for its own.
        earlier = read_report(output)
        if earlier.merged or (not earlier.shard and output.resolve() not in files):
            remove_reports(output.parent)
            files.discard(output.resolve())
    found = {file: read_report(file) for file in sorted(files)}
    reports = {file: report for file, report in found.items() if not report.merged}
    if not reports:
        raise MatrixError(f"There is no shard's report.json in {', '.join(map(str, paths))}. Name the shards' folders.")
    if output.resolve() in reports:
        raise MatrixError(f"{output} is a shard's report, and would be lost. Choose another --report.")
    shards: dict[int, Report] = {}
    for file, report in reports.items():
        if not report.shard:
            raise MatrixError(f"{file} is not from a shard. Make each with --shard=I/N.")
        if shards.setdefault(report.shard.index, report) is not report:
            raise MatrixError(f"{file} is a second report of shard {report.shard.index}. Remove one.")
    return shards


def _require_one_run(first: Report, second: Report) -> None:
    one, other = _shard(first), _shard(second)
    if (one.count, one.cells) != (other.count, other.cells):
        raise MatrixError("These shards did not split the same cells. Give each the same matrix, options and N.")
    ours, theirs = (
        {"the run id": each.run, "the matrix": each.matrix, **(each.options or {})} for each in (one, other)
    )
    if one.options is not None:
        # A machine may lack a backend that its models do not use, or have another build of one release.
        for name, version in first.libraries.items():
            if version and (their_version := second.libraries.get(name)):
                ours[name], theirs[name] = version.partition("+")[0], their_version.partition("+")[0]
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            raise MatrixError(
                f"Shards {one.index} and {other.index} are not of one run: they differ in {name} "
                f"({ours.get(name)!r} and {theirs.get(name)!r}). Run them again with the same."
            )


def _faults(reports: Mapping[int, Report], reported: set[str]) -> Iterator[str]:
    """Yield what went wrong outside any cell, such as a shard that is missing or was interrupted."""
    plan = _shard(next(iter(reports.values())))
    for number in range(1, plan.count + 1):
        if number not in reports:
            yield f"Shard {number}/{plan.count} is missing."
    for number, report in reports.items():
        if report.exit_code not in (EXIT_OK, EXIT_NOT_PROVEN):
            yield f"Shard {number}/{plan.count} ended with exit code {report.exit_code}."
    if unchecked := [cell_id for cell_id in plan.cells if cell_id not in reported]:
        yield f"Not checked: {', '.join(unchecked)}"
