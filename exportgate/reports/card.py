"""The head of an artifact's README: what it is, and what has and has not been proven of these very files."""

import json
from collections.abc import Iterator, Mapping, Sequence

from exportgate.core.escaping import one_line
from exportgate.core.private import in_public, public_path
from exportgate.core.quantities import size_in_words
from exportgate.make.folders.readme import README, SERVING
from exportgate.reports import key_figures
from exportgate.reports.cell import CellReport
from exportgate.reports.markdown import plain
from exportgate.run.steps import BuiltCell, Export
from exportgate.verdict.decision import decide
from exportgate.verdict.outcome import USER_SUITE, Outcome, Status
from exportgate.verdict.roles import Role

_VERDICT = "\n**Verdict: "
# How the card lists the checks that did not pass, in order.
_HEADINGS = {
    Status.FAILED: "Failed",
    Status.ERROR: "Could not run",
    Status.KNOWN_FAILURE: "Known to fail",
    Status.INCONCLUSIVE: "Could not tell",
    Status.ACCEPTED: "Could not tell, and accepted",
    Status.NOT_CHECKED: "Out of reach",
    Status.MEASURED: "Measured, with no budget",
    Status.NOT_APPLICABLE: "Does not apply",
    Status.NO_DEVICE: "Not run, for want of a device",
    Status.NOT_RUN: "Selected, and not run",
    Status.NOT_SELECTED: "Not run",
}


def write_card(built: BuiltCell, report: CellReport, claims: Mapping[str, str]) -> None:
    """Write the card of a stored build again. `claims` says what each suite stands for.

    A README that the exporter wrote itself is left alone.
    """
    assert built.stored
    store, key = built.context.store, built.stored.key
    file = built.stored.path / README
    old_text = file.read_text(encoding="utf-8") if file.is_file() else ""
    head, marker, serving = old_text.partition(SERVING)
    if not marker:
        return
    if isinstance(built, Export):
        # A run of a few checks keeps what an earlier one found.
        manifest = store.annotate(key, lambda known: {"card": {**known.get("card", {}), **_findings(report)}})
        findings = manifest["card"]
        about = "\n".join(_about(built, findings))
    else:
        # Its artifact was not opened in this run, so the card keeps its title and table.
        findings = store.manifest(key).get("card", {})
        about = head.partition(f"\n{_VERDICT}")[0] if _VERDICT in head else head.partition("\n")[0]
    lines = [about, *verdict_sections(built.context.ledger.outcomes()[key], claims)]
    if not findings.get("Served by"):
        lines.append("- How a serving library runs it. A run with `--client` checks that.")
    lines.append("- That every input is answered rightly. The checks feed a sample, made to find the usual faults.")
    lines.append("- That the source itself is any good, and how other hardware or other releases run it.\n")
    store.rewrite(key, README, "\n".join([*lines, marker + serving]))


def _findings(report: CellReport) -> dict[str, str]:
    """Return the rows of the card's table that this run's checks have found. An empty one erases an earlier run's."""
    rows = {}
    if labels := key_figures.headline_labels(report):
        rows["Against labels"] = f"{key_figures.quality(report)}, on {labels['covers']}"
    elif report.outcome(Role.OWN_SCORE) or not report.about["provenance"]["inputs"]:
        rows["Against labels"] = ""
    if score := key_figures.main_score(report):
        covers = score.outcome.details.get("covers", "its inputs")
        rows["Against the source"] = f"{key_figures.against_source(report)}, on {covers}"
    coverage = report.about.get("coverage", {})
    if coverage.get("longest"):
        rows["Longest input checked"] = f"{coverage['longest']:,} tokens"
    if coverage:
        rows["Not reached"] = ", ".join(coverage["not_reached"])
    served = report.outcome(Role.CLIENTS)
    if served and served.status is Status.PASSED:
        rows["Served by"] = ", ".join(served.details["clients"])
    elif served:
        rows["Served by"] = ""
    provenance = report.about["provenance"]
    libraries = ", ".join(f"{name} {version}" for name, version in provenance["libraries"].items())
    rows["Checked with"] = f"{libraries}, on {provenance['hardware']}"
    return rows


def _about(export: Export, findings: Mapping[str, str]) -> Iterator[str]:
    """Yield the card's front matter, its title and its table."""
    cell = export.context.cell
    source = cell.model.source
    model = export.model.source
    checkpoint = model.checkpoint
    artifact = export.artifact
    front_matter = {"license": checkpoint.licence, "base_model": source.hub_id, "tags": ["exportgate"]}
    yield "---"
    for key, setting in front_matter.items():
        if setting:
            yield f"{key}: {json.dumps(setting)}"
    yield "---"
    yield ""
    yield f"# {_text(cell.model.name)} as {_text(cell.target.name)}\n"
    rows = {
        "Source": f"{source.name}, with random weights" if source.miniature else source.public_name,
        "Adapter": checkpoint.adapter and public_path(checkpoint.adapter.name),
        "Revision": checkpoint.commit or f"weights with the digest {export.provenance['weights']}",
        "Licence": checkpoint.licence or "the source states none",
        "Task": model.task.name,
        "Precision and size": f"{artifact.precision.name}, {size_in_words(artifact.bytes)}",
        "Limits": ", ".join([*artifact.limits.notes(), *artifact.unchecked, *model.facts.notes]),
        **findings,
    }
    yield "| | |"
    yield "|---|---|"
    for name, value in rows.items():
        if value:
            yield f"| {name} | {_text(value)} |"


def verdict_sections(outcomes: Sequence[Outcome], claims: Mapping[str, str]) -> Iterator[str]:
    """Yield the verdict on a build, what was proven and what was not. `outcomes` are from all the runs on it."""
    verdict = decide(outcomes)
    partly = ", on only some of its checks" if verdict.passed and not verdict.proven else ""
    yield f"{_VERDICT}{verdict.result}{partly}.**"
    yield "\n## What was proven\n"
    yield from list(_proven_lines(outcomes, claims)) or ["Nothing."]
    yield "\n## What was not\n"
    for status, heading in _HEADINGS.items():
        if listed := [outcome for outcome in outcomes if outcome.status is status]:
            yield f"- {heading}: {_listing(listed)}."
    for part in verdict.not_checked:
        yield f"- Not checked: {_text(part)}"


def _proven_lines(outcomes: Sequence[Outcome], claims: Mapping[str, str]) -> Iterator[str]:
    """Yield a line for each suite in which a check passed, with what that suite claims."""
    for suite, claim in claims.items():
        in_suite = [outcome for outcome in outcomes if outcome.suite == suite]
        passed = [outcome for outcome in in_suite if outcome.status is Status.PASSED]
        if not passed:
            continue
        is_whole = all(
            each.status in (Status.PASSED, Status.NOT_APPLICABLE) and not each.not_checked for each in in_suite
        )
        statement = claim.capitalize() if is_whole else f"Only in part, that {claim}"
        yield f"- {statement}: {_listing(passed)}."


def _listing(outcomes: Sequence[Outcome]) -> str:
    """Return the checks' names, each with the reason that models.toml gives for waiving it, if any."""
    names = []
    for outcome in outcomes:
        name = _text(outcome.check) if outcome.suite == USER_SUITE else f"`{outcome.check}`"
        names.append(f"{name} ({_text(outcome.reason)})" if outcome.reason else name)
    return ", ".join(names)


def _text(value: object) -> str:
    """Return a value as one line of Markdown that is safe to publish."""
    return plain(one_line(in_public(str(value))))
