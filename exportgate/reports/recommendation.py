"""Which of a model's artifacts to ship: the fastest that passed, and of those that are level, the least rounded."""

from collections.abc import Sequence

from exportgate.core.precision import BITS
from exportgate.reports import measures
from exportgate.reports.cell import CellReport
from exportgate.reports.measures import digits, megabytes, request_ms
from exportgate.timing.race import is_slower, ratio
from exportgate.verdict.outcome import Status


def ranked(cells: Sequence[CellReport]) -> list[CellReport]:
    """Of one model's cells, those that passed and have a score, the best first. With no times, the smallest is."""
    # The link of a build that was held back leads to other files than those that were checked.
    passed = [cell for cell in cells if cell.verdict.passed and not cell.unlinked and measures.measure(cell)]
    if not (timed := [cell for cell in passed if request_ms(cell)]):
        # Files of one precision differ by a little that says nothing.
        least = min(map(megabytes, passed), default=0)
        return sorted(passed, key=lambda cell: max(megabytes(cell), 1.05 * least))
    order = list[CellReport]()
    while timed:
        fastest = min(timed, key=lambda cell: request_ms(cell) or 0)
        level = [cell for cell in timed if not is_slower(cell.about["in_turns"]["ms"], fastest.about["in_turns"]["ms"])]
        order.append(max(level, key=lambda cell: BITS[cell.about.get("precision", "fp32")]))
        timed.remove(order[-1])
    return order


def recommendation(cells: Sequence[CellReport]) -> list[str]:
    """For one model. Later lines are indented."""
    model = cells[0].model
    if cells[0].about.get("miniature"):
        return []
    # Drift is of the model itself, so a target that the baseline lacks has moved just as far.
    drift = {outcome.status for cell in cells for outcome in cell.checks if outcome.check == "test_drift"}
    if Status.FAILED in drift:
        return [f"{model}: ship nothing yet, since its answers have drifted from the baseline's."]
    if Status.INCONCLUSIVE in drift or Status.ERROR in drift:
        return [f"{model}: ship nothing yet, since its answers could not be compared with the baseline's."]
    order = ranked(cells)
    if not order:
        none_passed = all(cell.verdict.blocks for cell in cells)
        return [f"{model}: ship nothing yet, since no artifact passed."] if none_passed else []
    best = order[0]
    turns = best.about.get("in_turns", {})
    caveat = "" if best.complete else " Only some of its checks ran."
    if waived := best.having(Status.KNOWN_FAILURE, Status.ACCEPTED):
        caveat += f" models.toml waives {', '.join(outcome.check for outcome in waived)}."
    lines = [f"{model}: ship {best.target} ({_facts(best)}).{caveat}"]
    lines += [f"  Runner-up: {other.target} ({_facts(other)}), {_trade(other, best)}." for other in order[1:2]]
    if "request" in turns:
        lines.append(f"  A request is {turns['request']}, timed in turns over {len(turns['ms'])} loads.")
    elif order[1:]:
        why = f"since {turns['problem']}" if "problem" in turns else "as the latency suite would"
        lines.append(f"  It is the smallest. They were not timed in turns, {why}.")
    score = measures.score_check(best)
    if score and "covers" in score.details:
        lines.append(f"  The score is against the source, on {score.details['covers']}.")
    return lines


def _facts(cell: CellReport) -> str:
    time = request_ms(cell)
    found = [measures.quality(cell), f"{megabytes(cell):,.1f} MB", time and f"{digits(time)} ms"]
    return ", ".join(str(each) for each in (*found, measures.against_pytorch(cell)) if each)


def _trade(other: CellReport, best: CellReport) -> str:
    share = megabytes(other) / megabytes(best)
    size = "the same size" if 0.95 < share < 1.05 else f"{share:.2g} times the size"
    if not request_ms(other):
        return size
    theirs, ours = other.about["in_turns"]["ms"], best.about["in_turns"]["ms"]
    found = ratio(theirs, ours)
    bounds = f"95% interval {found.low - 1:+z.0%} to {found.high - 1:+z.0%}"
    speed = f"{found.ratio - 1:.0%} slower" if is_slower(theirs, ours) else "level in speed"
    return f"{speed} ({bounds}) and {size}"
