"""What has changed since the baseline, in words."""

from collections.abc import Iterator, Mapping, Sequence

from exportgate.core.private import private
from exportgate.reports.cell import CellReport
from exportgate.verdict.outcome import Status
from exportgate.verdict.roles import Role

# How many characters are quoted of the input that drifted most, and of its answers.
_QUOTED_INPUT = 60
_QUOTED_ANSWER = 80


def upgrade_lines(cells: Sequence[CellReport]) -> Iterator[str]:
    """Yield what has changed in each cell. Quotations of inputs are marked as private.

    What a failed check has found is left to that check's own message.
    """
    for cell in cells:
        if "changes" not in cell.about:
            continue
        failed = {outcome.check for outcome in cell.having(Status.FAILED)}
        yield f"{cell.id} since the baseline. Changed: {', '.join(cell.about['changes']) or 'nothing'}."
        labels = cell.details(Role.SCORE_DROP).get("labels")
        if labels and Role.SCORE_DROP not in failed:
            yield f"  {labels['summary']}"
        if covers := cell.details(Role.DRIFT).get("covers_baseline"):
            yield f"  Compared on {covers}{_changes_in_words(cell.metrics(Role.DRIFT))}."
        if order_drift := cell.metrics(Role.DRIFT).get("order_drift"):
            yield f"  On a scale from 0 to 1, the order of passages drifted by {order_drift:.2g}."
        if Role.DRIFT not in failed:
            yield from _drift_lines(cell)
        speed = cell.details(Role.SLOWDOWN).get("speed")
        if speed and Role.SLOWDOWN not in failed:
            yield f"  Speed: {speed['verdict']}; {speed['how']}."
        if cell.verdict.passed and "weights" in cell.about["changes"]:
            yield "  Save the baseline again, so that later changes are compared with this model."


def _drift_lines(cell: CellReport) -> Iterator[str]:
    drift = cell.metrics(Role.DRIFT)
    details = cell.details(Role.DRIFT)
    # The inputs that moved most are kept only where drift is judged.
    examples = details.get("examples", [])
    if drift.get("largest_drift") and "examples" in details:
        sizes = f"{drift['drift']:.2g} on average, and by {drift['largest_drift']:.2g} on the input that moved most"
        yield f"  On a scale from 0 (the same) to 1, its answers drifted by {sizes}."
    if "advice" in details:
        yield f"  {details['advice']}"
    if examples:
        worst = examples[0]
        before = worst["before"][:_QUOTED_ANSWER]
        now = worst["now"][:_QUOTED_ANSWER]
        quotation = f"{worst['input'][:_QUOTED_INPUT]!r}: {before!r} -> {now!r}"
        yield f"  Moved most: {private(quotation, instead=worst.get('from', 'see index.html'))}"


def _changes_in_words(drift: Mapping[str, float]) -> str:
    if "changed_answers" not in drift:
        return ""
    return f": {drift['changed_answers']:,.0f} of {drift['compared_answers']:,.0f} answers changed"
