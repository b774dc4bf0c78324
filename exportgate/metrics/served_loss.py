"""Estimates what a server loses against its source from the little that it shows. See docs/method/statistics.md.

With log-probabilities, KL divergence is taken over the tokens that are shown. With only text, it follows from how
often, and by how much, the server's greedy token is not the source's.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from exportgate.core.arrays import Array
from exportgate.metrics.intervals import Bootstrap, ratio

# The sizes of noise among which that of a server is looked for, in nats.
_NOISE_SCALES = np.geomspace(1e-5, 100, 100)
# How far the log-likelihood falls at the ends of the interval. With no differing token, 95% takes 3 and not 1.92.
_LIKELIHOOD_DROP = 3.0
# The variance of Gumbel noise of scale 1.
_GUMBEL_VARIANCE = math.pi**2 / 6


@dataclass(frozen=True)
class Choice:
    """One token that a server chose, as the source sees it."""

    # Its place in the reply, from 0, and its id.
    step: int
    token: int
    # How far the source's logit for it is under that of its likeliest token.
    gap: float
    # The same for each of the source's likeliest tokens.
    gaps: Array
    # The chance that two draws from the source differ here. Noise costs nothing where the source is sure.
    uncertainty: float
    # The KL divergence over the server's likeliest tokens, if it shows them.
    kl: float | None = None


@dataclass(frozen=True)
class Estimate:
    """A loss, with the ends of its 95% interval."""

    value: float
    low: float
    high: float


def kl_over_shown(source: Mapping[int, float], server: Mapping[int, float], tokens: Collection[int]) -> float:
    """Return KL(source, server) among some tokens, from the log-probabilities of each side's likeliest tokens.

    A token that one side does not list gets that side's lowest, which is the most that it can have. Each side is then
    normalised over these tokens, since some servers have done so already.
    """
    log_p, log_q = (_normalised(side, tokens) for side in (source, server))
    return max(0.0, float(np.exp(log_p) @ (log_p - log_q)))


def _normalised(listed: Mapping[int, float], tokens: Collection[int]) -> Array:
    lowest = min(listed.values())
    logprobs = np.array([listed.get(token, lowest) for token in tokens])
    return np.asarray(logprobs - np.logaddexp.reduce(logprobs))


def mean_over_inputs(losses: Sequence[Sequence[float]]) -> Estimate:
    """Return the mean of all the losses. Each inner list is one input's, and those are resampled together."""
    tally = np.array([(sum(each), len(each)) for each in losses], float)
    bootstrap = Bootstrap([""] * len(losses), range(len(losses)))
    value = bootstrap.value(ratio(tally))
    low, high = bootstrap.interval(ratio(tally)) or (value, value)
    return Estimate(value, max(0.0, low), high)


def kl_from_choices(choices: Sequence[Choice]) -> Estimate:
    """Return the KL divergence that noise on the source's logits would cause, if it were to explain these choices.

    Under Gumbel noise of scale s, the greedy token is a draw from softmax(logits / s), so s has a plain likelihood.
    """
    gaps = np.stack([choice.gaps for choice in choices])
    chosen = sum(choice.gap for choice in choices)

    # The second search is a finer one, among the scales that the first has left.
    scales = _NOISE_SCALES
    for _ in range(2):
        likelihood = np.array([-chosen / scale - np.log(np.exp(-gaps / scale).sum(axis=1)).sum() for scale in scales])
        plausible = scales[likelihood >= likelihood.max() - _LIKELIHOOD_DROP]
        likeliest = float(scales[likelihood.argmax()])
        step = scales[1] / scales[0]
        scales = np.geomspace(plausible[0] / step, plausible[-1] * step, len(scales))

    per_variance = _kl_per_squared_scale(choices)
    high = per_variance * float(plausible[-1]) ** 2
    if not chosen:
        return Estimate(0.0, 0.0, high)
    return Estimate(per_variance * likeliest**2, per_variance * float(plausible[0]) ** 2, high)


def noise_scale(kl: float, choices: Sequence[Choice]) -> float:
    """Return the scale of the noise that would cause a KL divergence at the places of these choices."""
    return math.sqrt(kl / _kl_per_squared_scale(choices))


def surprise(gaps: Sequence[float], occasions: int, scale: float) -> float:
    """Return minus the logarithm of a bound on the chance that noise tips some of many choices by these gaps."""
    ways = math.lgamma(occasions + 1) - math.lgamma(len(gaps) + 1) - math.lgamma(max(0, occasions - len(gaps)) + 1)
    return sum(gaps) / scale - max(0.0, ways)


def _kl_per_squared_scale(choices: Sequence[Choice]) -> float:
    """Small noise of variance v on each logit costs v / 2 times the source's uncertainty."""
    uncertainty = float(np.mean([choice.uncertainty for choice in choices]))
    return _GUMBEL_VARIANCE / 2 * max(uncertainty, 1e-3)
