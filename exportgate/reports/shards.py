"""`exportgate merge`: one report from those of a run's shards."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from exportgate.core.errors import MatrixError
from exportgate.reports.cell import CellReport, Report, Shard
from exportgate.reports.report_json import read_report
from exportgate.reports.writing import remove_reports
from exportgate.verdict.decision import EXIT_FAILED, EXIT_NOT_PROVEN, EXIT_OK, exit_code


def merge(paths: Sequence[Path], output: Path) -> Report:
    """Return the report of a whole run, which is to be written to `output`.

    Each path is a shard's report.json, or a folder to search for them. One that is not there is a missing shard.
    """
    reports = _read_shards(paths, output)
    # Two shards may both have a library that a third lacks, so every pair is compared.
    for one, other in itertools.combinations(reports.values(), 2):
        _require_one_run(one, other)
    first = next(iter(reports.values()))
    cells: list[CellReport] = []
    left_out: dict[str, str] = {}
    shards_problems: list[str] = []
    for report in reports.values():
        cells += report.cells
        left_out.update(report.left_out)
        shards_problems += report.problems
    order = {cell_id: place for place, cell_id in enumerate(_shard(first).cells)}
    cells.sort(key=lambda cell: order.get(cell.id, len(order)))

    reported = {cell.id for cell in cells} | set(left_out)
    run_problems = list(_problems_of_run(reports, reported))
    code = EXIT_FAILED if run_problems else exit_code([cell.verdict for cell in cells])
    if code == EXIT_OK and any(map(_is_unproven_despite_its_cells, reports.values())):
        code = EXIT_NOT_PROVEN
    problems = [*run_problems, *dict.fromkeys(shards_problems)]
    return replace(
        first, exit_code=code, cells=cells, left_out=left_out, problems=problems, shard=None, merged=len(reports)
    )


def _shard(report: Report) -> Shard:
    assert report.shard
    return report.shard


def _is_unproven_despite_its_cells(report: Report) -> bool:
    """Return whether a shard ended as not proven though its cells do not show why. A later release's may."""
    return report.exit_code == EXIT_NOT_PROVEN and exit_code([cell.verdict for cell in report.cells]) == EXIT_OK


def _read_shards(paths: Sequence[Path], output: Path) -> dict[int, Report]:
    """Return each shard's report, by the shard's number. Reports that were themselves merged are passed over."""
    files = _find_reports(paths)
    if _is_stale_result(output, files):
        # If this merge is refused, an earlier verdict must not pass for its own.
        remove_reports(output.parent)
        files.discard(output.resolve())
    reports = {}
    for file in sorted(files):
        report = read_report(file)
        if not report.merged:
            reports[file] = report
    if not reports:
        raise MatrixError(f"There is no shard's report.json in {', '.join(map(str, paths))}. Name the shards' folders.")
    if output.resolve() in reports:
        raise MatrixError(f"{output} is a shard's report, and would be lost. Choose another --report.")
    return _by_shard_number(reports)


def _find_reports(paths: Sequence[Path]) -> set[Path]:
    files = set()
    for path in paths:
        if path.is_file():
            files.add(path.resolve())
        else:
            files.update(file.resolve() for file in path.rglob("report.json"))
    return files


def _is_stale_result(output: Path, inputs: set[Path]) -> bool:
    """Return whether `output` holds the result of an earlier merge, or of a whole run that is not being merged."""
    try:
        earlier = read_report(output)
    except MatrixError:
        return False
    if earlier.merged:
        return True
    return not earlier.shard and output.resolve() not in inputs


def _by_shard_number(reports: Mapping[Path, Report]) -> dict[int, Report]:
    shards: dict[int, Report] = {}
    for file, report in reports.items():
        if not report.shard:
            raise MatrixError(f"{file} is not from a shard. Make each with --shard=I/N.")
        if report.shard.index in shards:
            raise MatrixError(f"{file} is a second report of shard {report.shard.index}. Remove one.")
        shards[report.shard.index] = report
    return shards


def _require_one_run(first: Report, second: Report) -> None:
    """Raise MatrixError unless two shards are of the same run, matrix, options and library releases."""
    one = _shard(first)
    other = _shard(second)
    if one.count != other.count or one.cells != other.cells:
        raise MatrixError("These shards did not split the same cells. Give each the same matrix, options and N.")
    ours = _run_identity(one)
    theirs = _run_identity(other)
    if one.options is not None:
        for library, our_version in first.libraries.items():
            their_version = second.libraries.get(library)
            # A machine may lack a backend that its models do not use.
            if our_version and their_version:
                ours[library] = _release(our_version)
                theirs[library] = _release(their_version)
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            raise MatrixError(
                f"Shards {one.index} and {other.index} are not of one run: they differ in {name} "
                f"({ours.get(name)!r} and {theirs.get(name)!r}). Run them again with the same."
            )


def _run_identity(shard: Shard) -> dict[str, object]:
    return {"the run id": shard.run, "the matrix": shard.matrix, **(shard.options or {})}


def _release(version: str) -> str:
    """Return a version without its local part, since machines may have different builds of one release."""
    return version.partition("+")[0]


def _problems_of_run(reports: Mapping[int, Report], reported: set[str]) -> Iterator[str]:
    """Yield what went wrong outside any cell, such as a shard that is missing or was interrupted."""
    any_shard = _shard(next(iter(reports.values())))
    count = any_shard.count
    for number in range(1, count + 1):
        if number not in reports:
            yield f"Shard {number}/{count} is missing."
    for number, report in reports.items():
        if report.exit_code not in (EXIT_OK, EXIT_NOT_PROVEN):
            yield f"Shard {number}/{count} ended with exit code {report.exit_code}."
    unchecked = [cell_id for cell_id in any_shard.cells if cell_id not in reported]
    if unchecked:
        yield f"Not checked: {', '.join(unchecked)}"
