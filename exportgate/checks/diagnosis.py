"""Turns a failure into a few lines: the smallest input that shows it, its pattern, and where it starts."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from exportgate.checks.causes import candidates
from exportgate.checks.pattern import pattern
from exportgate.core.arrays import Array
from exportgate.core.errors import GateError, Refused
from exportgate.core.limits import Limits
from exportgate.core.precision import EXACT
from exportgate.judge.evidence import Evidence
from exportgate.judge.policy import MARGINS
from exportgate.metrics.comparison import by_layer, compare, inner_errors
from exportgate.metrics.measure import MAX_ERROR
from exportgate.pipelines.probe import Probe
from exportgate.run.answers import LARGE_MODEL, Answers
from exportgate.run.runner import Runner
from exportgate.run.weights import Weights

_MOST_ATTEMPTS = 120
# Relative errors of an inner value that need no explaining.
_FP32_NOISE, _UNKNOWN_ROUNDING = 5e-5, 0.3


@dataclass(frozen=True)
class Wrong:
    summary: str
    # The first position that is wrong. None if there was no answer.
    first: tuple[int, int] | None = None


Attempt = Callable[[Probe, Runner], Wrong | None]


class Mismatch(AssertionError):
    """A failed probe, with the means to try others in the same way."""

    def __init__(self, probe: Probe, wrong: Wrong, attempt: Attempt, answers: Answers, to_reference: bool) -> None:
        super().__init__(
            f"{wrong.summary[:1].upper()}{wrong.summary[1:]}\n  on:        {probe.name} ({probe.describe()})"
        )
        self.probe, self.attempt, self.answers = probe, attempt, answers
        # A change that only makes an artifact agree with itself explains nothing.
        self.to_reference = to_reference


def diagnose(mismatch: Mismatch, evidence: Evidence, weights: Weights) -> list[tuple[str, str]]:
    """Labelled lines. A diagnosis that breaks off does not hide the failure."""
    lines, answers = [], mismatch.answers
    try:
        for line in _findings(mismatch, answers, evidence, weights):
            lines.append(line)
    except (GateError, Refused) as error:
        lines.append(("stopped", f"the diagnosis could not go on: {error}"))
        answers.runner.close()
    answers.reference.close()
    return lines


def _findings(mismatch: Mismatch, answers: Answers, evidence: Evidence, weights: Weights) -> Iterator[tuple[str, str]]:
    attempt, runner = mismatch.attempt, answers.runner
    if (wrong := attempt(mismatch.probe, runner)) is None:
        yield "pattern", "it did not fail when fed again, so it depends on chance or on earlier calls"
        return
    if mismatch.to_reference and (cause := _missing_adapter(answers, weights)):
        yield "cause", cause
        return
    for cause, changed in (
        candidates(mismatch.probe, runner.wiring, answers.source.facts) if mismatch.to_reference else ()
    ):
        if attempt(changed, runner) is None and _fits_natural_input(mismatch, changed):
            yield "cause", cause
            return
    probe, wrong, finished = _shrink(mismatch.probe, wrong, lambda smaller: attempt(smaller, runner), runner.limits)
    yield "smallest", probe.describe() + ("" if finished else " (a smaller one may exist)")
    if finished:
        hints = pattern(probe, answers.source.facts, attempt(probe.reworded(), runner) is None)
        yield "pattern", "; ".join(hints)
    if answers.source.facts.parameters.needed > LARGE_MODEL:
        answers.unload()
    if wrong.first is not None:
        exact = answers.reference.trace(probe)
        errors = inner_errors(runner.trace(probe), exact)
        evidence.details["by_layer"] = by_layer(errors)
        yield "where", _parting(errors, _allowance(answers, probe, exact))
    if (plain := runner.unoptimised()) is None:
        yield "optimiser", "this runtime's graph optimisation cannot be turned off, so it was not ruled out"
        return
    with closing(plain):
        stays = attempt(probe, plain) is not None
    verdict = (
        "stays with graph optimisation off, so it is in the file" if stays else "goes away with graph optimisation off"
    )
    yield "optimiser", f"the fault {verdict}"


def _missing_adapter(answers: Answers, weights: Weights) -> str | None:
    """By its weights; or where they cannot tell, by which of the two it answers like."""
    if not (shares := weights.adapter) or (shares.changed and shares.settled):
        return shares.fault if shares else None
    probe = answers.probes.natural[0]
    # The base may have no such output, and the artifact may not run at all.
    with suppress(GateError, Refused):
        ours = answers.actual(probe)
        answers.unload()
        bare = compare(ours, answers.reference.of_bare_base(probe)).errors.mean()
        with suppress(Refused):
            if bare >= compare(ours, answers.expected(probe)).errors.mean() / 2:
                return None
        return "the adapter is missing: it answers as the bare base does. Merge the adapter before exporting"
    return None


def _fits_natural_input(mismatch: Mismatch, changed: Probe) -> bool:
    """On one token, many a change is no change; and a function of larger values makes any near miss look smaller."""
    natural, runner, probe = mismatch.answers.probes.natural[0], mismatch.answers.runner, mismatch.probe
    if changed.tampering:
        return mismatch.attempt(replace(natural, tampering=changed.tampering), runner) is None
    unchanged = replace(natural, output=probe.output, plan=probe.plan and natural.plan)
    return changed.transforms == probe.transforms or mismatch.attempt(unchanged, runner) is not None


def _shrink(
    probe: Probe, wrong: Wrong, attempt: Callable[[Probe], Wrong | None], limits: Limits
) -> tuple[Probe, Wrong, bool]:
    tried = {probe}
    while len(tried) <= _MOST_ATTEMPTS:
        for smaller in probe.simpler(wrong.first, limits.padding == "left"):
            if smaller not in tried:
                tried.add(smaller)
                if found := attempt(smaller):
                    probe, wrong = smaller, found
                    break
        else:
            return probe, wrong, True
    return probe, wrong, False


def _allowance(answers: Answers, probe: Probe, exact: Mapping[str, Array]) -> Callable[[str], float]:
    """The error that the artifact's precision explains in each inner value."""
    twin = answers.precision.twin
    if twin is None:
        return lambda name: _UNKNOWN_ROUNDING
    predicted = {} if twin == EXACT else inner_errors(answers.reference.trace(probe, twin), exact)
    return lambda name: max(_FP32_NOISE, MARGINS[MAX_ERROR] * predicted.get(name, 0))


def _parting(errors: Mapping[str, float], allowed: Callable[[str], float]) -> str:
    """Modules where the graph is ours; otherwise each layer's keys and values."""
    for kind in ("module", "cache"):
        names = [name for name in errors if name.startswith(kind)]
        if (index := next((index for index, name in enumerate(names) if errors[name] > allowed(name)), None)) is None:
            continue
        name, size = names[index].partition(" ")[2], f"relative error {errors[names[index]]:.2g}"
        if kind == "module":
            before = f"; it agrees up to {names[index - 1].partition(' ')[2]}" if index else ""
            return f"first at the output of {name} ({size}){before}"
        layer, part = name.split(".")
        suspect = f"layer {int(layer) - 1}" if layer != "0" else "the embedding"
        held = f"{part.replace('_', ' ')}s"
        return f"first in the {held} of layer {layer} ({size}), so in {suspect} or in how layer {layer} makes them"
    if modules := [name for name in errors if name.startswith("module")]:
        return f"every module agrees, so after {modules[-1].partition(' ')[2]}"
    if errors:
        return (
            f"every layer's keys and values agree, so in layer {list(errors)[-1].split()[1].split('.')[0]} or after it"
        )
    return "unknown: this graph shows none of its layers"
