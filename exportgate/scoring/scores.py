"""From both sides' answers to a score: each metric with its interval, each kind of text apart, and the worst inputs."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.private import in_full
from exportgate.metrics.answer import Answer
from exportgate.metrics.comparison import Comparison, aligned, compare
from exportgate.metrics.intervals import Bootstrap, Interval, Statistic, percentile, ratio
from exportgate.metrics.measure import KIND_KL, MEAN_KL, P99_KL, PERPLEXITY_RATIO, TOP1, Metric
from exportgate.metrics.odds import Losses
from exportgate.models.source import SourceModel
from exportgate.pipelines.facts import Tokens
from exportgate.pipelines.items import Item, query_of, transcript_of
from exportgate.pipelines.probe import Probe
from exportgate.tasks.base import Compared

# How many of the worst passages are shown, and how many characters of each one's label.
_MOST_PASSAGES = 5
_LONGEST_LABEL = 200
# How many positions are shown before and after a passage's worst, and how many tokens lead up to those.
_SHOWN_BEFORE = 7
_SHOWN_AFTER = 4
_CONTEXT_TOKENS = 24
# Not far past this, exp() overflows in float64.
_LARGEST_EXPONENT = 700


@dataclass(frozen=True)
class Passage:
    """A text that a language model was fed, or a piece of one. Pieces have their text's label."""

    # The kind of text, such as prose or code. A reply to an image is of the kind "pictures".
    kind: str
    label: str
    ids: Tokens
    losses: Losses
    # The file and line of one of the user's texts.
    origin: str = ""


@dataclass(frozen=True)
class Scored:
    """A task's metrics on one sample of inputs."""

    values: Mapping[Metric, float]
    # How many positions were scored, or else whatever the task's head counts.
    count: int
    # How many inputs were resampled. The pieces of a text, or a query's passages, count as one.
    inputs: int
    intervals: Mapping[Metric, Interval]
    # Inputs that the task's head picked to show, each with texts by name.
    examples: Sequence[Mapping[str, str]] = ()
    # Only a language model has these: what it was fed, and its score on each kind of text, if there are several.
    passages: Sequence[Passage] = ()
    kinds: Mapping[str, "Scored"] = field(default_factory=dict)


def score_answers(source: SourceModel, probes: Sequence[Probe], ours: list[Answer], theirs: list[Answer]) -> Scored:
    """Return the score of the artifact's answers to some probes (`ours`) against the reference's (`theirs`)."""
    comparisons = [compare(*aligned(actual, expected)) for actual, expected in zip(ours, theirs, strict=True)]
    overall = Comparison.joined(comparisons)
    if source.task.head.reads_on:
        # A language model is scored on the next token at each position of a text.
        passages = []
        for probe, actual, expected, found in zip(probes, ours, theirs, comparisons, strict=True):
            passages.append(passage_of(probe, Losses.exact(actual, expected, found)))
        scored = score_passages(passages)
        return replace(scored, values={**scored.values, **overall.metrics()})

    items = [item for probe in probes for item in probe.items]
    score = source.task.head.score(Compared(source.facts, source.checkpoint, items, ours, theirs))
    examples = [_example(source, item, texts) for item, texts in score.examples]
    units = [_resampling_unit(probe, number) for number, probe in enumerate(probes)]
    bootstrap = Bootstrap([""] * len(probes), units)

    values = {**overall.metrics(), **score.values}
    statistics: dict[Metric, Statistic] = {}
    if overall.kl.size:
        statistics = _logit_statistics([(found.kl, found.agree, found.extra_loss) for found in comparisons])
        values[P99_KL] = bootstrap.value(statistics[P99_KL])
    for metric, tally in score.tallies.items():
        statistics[metric] = ratio(np.array(tally, float))
    count = score.count or len(overall.kl) or len(probes)
    return Scored(values, count, len(set(units)), _intervals(bootstrap, statistics, values), examples)


def passage_of(probe: Probe, losses: Losses) -> Passage:
    """Return the text that a probe feeds, with the losses on it."""
    return Passage(_kind(probe), probe.name, probe.plan.rows[0] if probe.plan else (), losses, probe.origin)


def score_passages(passages: Sequence[Passage]) -> Scored:
    """Return a language model's score on some texts. If they are of several kinds, each kind is also scored apart."""
    kinds = [passage.kind for passage in passages]
    losses = [passage.losses for passage in passages]
    # The pieces of one text are resampled together.
    units = [(passage.kind, passage.label) for passage in passages]
    bootstrap = Bootstrap(kinds, units)
    statistics = _logit_statistics([(each.kl, each.agree, each.extra_loss[each.labels >= 0]) for each in losses])

    def score_of(kind: str | None, statistics: Mapping[Metric, Statistic]) -> Scored:
        """Return the score on the passages of one kind, or with None, on all of them."""
        values = {metric: bootstrap.value(statistic, kind) for metric, statistic in statistics.items()}
        included = [number for number, each in enumerate(kinds) if kind in (None, each)]
        positions = sum(len(losses[number].kl) for number in included)
        inputs = len({units[number] for number in included})
        # One kind has only a few positions past its 99th percentile, which is too few for an interval.
        steady = {metric: each for metric, each in statistics.items() if kind is None or metric != P99_KL}
        return Scored(values, positions, inputs, _intervals(bootstrap, steady, values, kind))

    def worst_kind(counts: Array) -> Array:
        """Return the largest mean KL of any one kind, for each resampling."""
        by_kind = [statistics[MEAN_KL](counts * np.equal(kinds, kind)) for kind in set(kinds)]
        return np.asarray(np.max(by_kind, axis=0))

    apart: dict[str, Scored] = {}
    if len(set(kinds)) > 1:
        apart = {kind: score_of(kind, statistics) for kind in dict.fromkeys(kinds)}
    overall = score_of(None, {**statistics, KIND_KL: worst_kind})
    return replace(overall, passages=passages, kinds=apart)


def with_wider_intervals(score: Scored, factor: float) -> Scored:
    """Return a score in which each end of each interval is `factor` times as far from its value."""
    intervals = {}
    for metric, (low, high) in score.intervals.items():
        value = score.values[metric]
        intervals[metric] = _clipped(metric, value, value - factor * (value - low), value + factor * (high - value))
    return replace(score, intervals=intervals)


def worst_passages(passages: Sequence[Passage], spell: Callable[[list[Tokens]], list[str]]) -> list[dict[str, object]]:
    """Return the passages with the largest mean KL, each around its worst position, as report.json has them.

    `spell` makes text of each row of ids. It is called once.
    """
    worst = sorted(passages, key=_mean_kl)[::-1][:_MOST_PASSAGES]
    excerpts = [_around_the_worst(passage.losses) for passage in worst]
    contexts = []
    shown_ids: set[int] = set()
    for passage, excerpt in zip(worst, excerpts, strict=True):
        contexts.append(_context(passage, excerpt[0]))
        ids = (*passage.losses.labels[excerpt], *passage.losses.choices[excerpt].flat)
        shown_ids.update(int(token) for token in ids if token >= 0)
    rows = [*contexts, *((token,) for token in shown_ids)]
    spelt = dict(zip(rows, spell(rows), strict=True))

    return [
        {
            "kind": passage.kind,
            "input": in_full(passage.label)[:_LONGEST_LABEL],
            "from": passage.origin,
            "mean_kl": _mean_kl(passage),
            "after": spelt[context],
            "tokens": [_token_row(passage.losses, index, spelt) for index in excerpt],
        }
        for passage, excerpt, context in zip(worst, excerpts, contexts, strict=True)
    ]


def _example(source: SourceModel, item: Item, texts: Mapping[str, str]) -> dict[str, str]:
    """Return an input with the head's `texts` about it, and with whatever else there is to show of it."""
    example = {"input": item.label, **texts}
    optional = {
        "from": item.origin or None,
        "transcript": transcript_of(item),
        "image": source.task.modality.preview(item, source.inputs),
    }
    for name, value in optional.items():
        if value is not None:
            example[name] = value
    return example


def _resampling_unit(probe: Probe, number: int) -> Hashable:
    """Return a probe's query, so that one query's passages are resampled together, or else its own number."""
    if probe.items and (query := query_of(probe.items[0])):
        return query
    return number


def _kind(probe: Probe) -> str:
    """Return the kind of passage that a probe is. Reports store these words."""
    return "pictures" if probe.plan and probe.plan.images else "text"


def _mean_kl(passage: Passage) -> float:
    return float(passage.losses.kl.mean())


def _around_the_worst(losses: Losses) -> list[int]:
    """Return the indices of the scored position with the largest KL, and of those that adjoin it with no gap."""
    worst = int(losses.kl.argmax())
    columns = losses.columns
    near = range(max(0, worst - _SHOWN_BEFORE), min(len(columns), worst + _SHOWN_AFTER + 1))
    return [index for index in near if columns[index] - columns[worst] == index - worst]


def _context(passage: Passage, index: int) -> Tokens:
    """Return the last tokens of text that the model had read at one of a passage's scored positions."""
    read = passage.ids[: passage.losses.columns[index] + 1]
    return tuple(token for token in read if token >= 0)[-_CONTEXT_TOKENS:]


def _token_row(losses: Losses, index: int, spelt: Mapping[Tokens, str]) -> dict[str, object]:
    """Return one scored position: the token that follows it, each side's top token and its probability, and the KL."""
    reference_top, artifact_top = losses.choices[index]
    reference_p, artifact_p = losses.sureness[index]
    return {
        "text": spelt.get((int(losses.labels[index]),), ""),
        "reference": spelt.get((int(reference_top),), ""),
        "artifact": spelt.get((int(artifact_top),), ""),
        "reference_p": float(f"{reference_p:.3g}"),
        "artifact_p": float(f"{artifact_p:.3g}"),
        "kl": float(f"{losses.kl[index]:.3g}"),
    }


def _logit_statistics(inputs: Sequence[tuple[Array, Array, Array]]) -> dict[Metric, Statistic]:
    """Return the statistics of logits, from each input's KL, top-1 agreement and extra loss at each position."""
    kls, agreements, extra_losses = zip(*inputs, strict=True)
    statistics = {MEAN_KL: _mean(kls), P99_KL: percentile(kls, 0.99), TOP1: _mean(agreements)}
    if any(len(each) for each in extra_losses):
        mean_extra_loss = _mean(extra_losses)
        statistics[PERPLEXITY_RATIO] = lambda counts: np.exp(np.minimum(mean_extra_loss(counts), _LARGEST_EXPONENT))
    return statistics


def _mean(inputs: Sequence[Array]) -> Statistic:
    """Return the statistic that is the mean over all the inputs' positions.

    An input that is not finite makes infinite the means of the resamplings that draw it, and no others.
    """
    tally = np.array([(each.sum(), len(each)) for each in inputs], float)
    not_finite = ~np.isfinite(tally[:, 0])
    mean_of_finite = ratio(np.where(not_finite[:, None], 0, tally))
    return lambda counts: np.where(counts[:, not_finite].any(1), np.inf, mean_of_finite(counts))


def _intervals(
    bootstrap: Bootstrap,
    statistics: Mapping[Metric, Statistic],
    values: Mapping[Metric, float],
    kind: str | None = None,
) -> dict[Metric, Interval]:
    """Return the interval of each metric that has a value, where there are enough inputs for one."""
    intervals = {}
    for metric, statistic in statistics.items():
        if metric not in values:
            continue
        if interval := bootstrap.interval(statistic, kind):
            intervals[metric] = _clipped(metric, values[metric], *interval)
    return intervals


def _clipped(metric: Metric, value: float, low: float, high: float) -> Interval:
    """Return an interval cut to what is possible: no loss is under 0, and no share over 1.

    It always holds the value, though rounding may put a cosine just past 1.
    """
    low = max(0, low)
    if metric.best == 1:
        high = min(high, 1)
    return min(value, low), max(value, high)
