"""Which of a model's artifacts to ship: the fastest that passed, and of equally fast ones, that with the most bits."""

from collections.abc import Iterator, Sequence

from exportgate.core.precision import BITS
from exportgate.reports import key_figures
from exportgate.reports.cell import CellReport
from exportgate.reports.formatting import digits
from exportgate.reports.grid import by_model
from exportgate.reports.key_figures import main_score, megabytes, request_ms
from exportgate.timing.race import is_slower, ratio
from exportgate.verdict.outcome import Status
from exportgate.verdict.roles import Role

# Sizes within this share of each other count as the same, since files of one precision differ by that much.
_SAME_SIZE = 0.05


def ranked(cells: Sequence[CellReport]) -> list[CellReport]:
    """Return those of a model's cells that passed and have a score, the best first.

    If none was timed, the smallest is the best.
    """
    # An `unlinked` cell is left out, since artifacts/MODEL/TARGET does not hold the proven files of this run.
    artifacts = [cell for cell in cells if "endpoint" not in cell.about and not cell.unlinked]
    passed = [cell for cell in artifacts if cell.verdict.passed and main_score(cell)]
    timed = [cell for cell in passed if request_ms(cell)]
    return _by_speed(timed) if timed else _by_size(passed)


def _by_size(cells: Sequence[CellReport]) -> list[CellReport]:
    smallest = min(map(megabytes, cells), default=0)
    # Those that are about as small as the smallest tie, and so keep the matrix's order.
    about_as_small = (1 + _SAME_SIZE) * smallest
    return sorted(cells, key=lambda cell: max(megabytes(cell), about_as_small))


def _by_speed(cells: Sequence[CellReport]) -> list[CellReport]:
    """Return the cells, the fastest first. Of those that are not clearly slower, the one with the most bits leads."""
    remaining = list(cells)
    order = []
    while remaining:
        fastest = min(remaining, key=lambda cell: request_ms(cell) or 0)
        level = [cell for cell in remaining if not is_slower(cell.interleaved["ms"], fastest.interleaved["ms"])]
        least_rounded = max(level, key=lambda cell: BITS[cell.precision])
        order.append(least_rounded)
        remaining.remove(least_rounded)
    return order


def recommendations(cells: Sequence[CellReport]) -> Iterator[str]:
    """Yield the lines that say which artifact of each model to ship."""
    for cells_of_model in by_model(cells).values():
        yield from recommendation(cells_of_model)


def recommendation(cells: Sequence[CellReport]) -> list[str]:
    """Return the lines that say which of one model's artifacts to ship. Those after the first are indented."""
    # A server has been shipped already.
    cells = [cell for cell in cells if "endpoint" not in cell.about]
    if not cells or cells[0].is_miniature:
        return []
    model = cells[0].model
    # These checks are of the model itself, so they speak for a target that the baseline lacks too.
    of_score, of_drift = (_statuses(cells, role) for role in (Role.SCORE_DROP, Role.DRIFT))
    if Status.FAILED in of_score:
        return [f"{model}: ship nothing yet, since it does worse on your labels than the baseline did."]
    if Status.FAILED in of_drift:
        return [f"{model}: ship nothing yet, since its answers have drifted from the baseline's."]
    if (of_score | of_drift) & {Status.INCONCLUSIVE, Status.ERROR}:
        return [f"{model}: ship nothing yet, since its answers could not be compared with the baseline's."]
    order = ranked(cells)
    if order:
        return _ship_lines(order)
    if all(cell.verdict.blocks for cell in cells):
        return [f"{model}: ship nothing yet, since no artifact passed."]
    return []


def _statuses(cells: Sequence[CellReport], check: str) -> set[Status]:
    return {outcome.status for cell in cells for outcome in cell.checks if outcome.check == check}


def _ship_lines(order: Sequence[CellReport]) -> list[str]:
    best, *others = order
    lines = [f"{best.model}: ship {best.target} ({_figures(best)}).{_caveats(best)}"]
    if others:
        runner_up = others[0]
        lines.append(f"  Runner-up: {runner_up.target} ({_figures(runner_up)}), {_trade_off(runner_up, best)}.")
    timing = best.interleaved
    if "request" in timing:
        lines.append(f"  A request is {timing['request']}. The times are from {len(timing['ms'])} interleaved rounds.")
    elif others:
        why = f"since {timing['problem']}" if "problem" in timing else "which the latency checks would do"
        lines.append(f"  It is the smallest. They were not timed against each other, {why}.")
    score = main_score(best)
    # The notes say what a rounded artifact's score was taken on, and the table of labels has it in its heading.
    is_said_elsewhere = best.precision != "fp32" or key_figures.headline_labels(best)
    if score and "covers" in score.outcome.details and not is_said_elsewhere:
        lines.append(f"  The score is against the source, on {score.outcome.details['covers']}.")
    return lines


def _caveats(cell: CellReport) -> str:
    text = ""
    if not cell.complete:
        text += " Only some of its checks ran."
    waived = cell.having(Status.KNOWN_FAILURE, Status.ACCEPTED)
    if waived:
        text += f" models.toml waives {', '.join(outcome.check for outcome in waived)}."
    return text


def _figures(cell: CellReport) -> str:
    figures = [key_figures.quality(cell), key_figures.size(cell)]
    milliseconds = request_ms(cell)
    if milliseconds:
        figures.append(f"{digits(milliseconds)} ms a request")
    speedup = key_figures.against_pytorch(cell)
    if speedup:
        figures.append(speedup)
    return ", ".join(figures)


def _trade_off(other: CellReport, best: CellReport) -> str:
    """Return how another artifact's speed and size compare with the best one's."""
    size_ratio = megabytes(other) / megabytes(best)
    is_same_size = 1 - _SAME_SIZE < size_ratio < 1 + _SAME_SIZE
    size = "the same size" if is_same_size else f"{size_ratio:.2g} times the size"
    if not request_ms(other):
        return size
    other_times = other.interleaved["ms"]
    best_times = best.interleaved["ms"]
    slowdown = ratio(other_times, best_times)
    speed = f"{slowdown.ratio - 1:.0%} slower" if is_slower(other_times, best_times) else "level in speed"
    bounds = f"95% interval {slowdown.low - 1:+z.0%} to {slowdown.high - 1:+z.0%}"
    return f"{speed} ({bounds}) and {size}"
