"""The one rule for a generated token that is not the best: it is no fault if the error allowed could have tipped it."""

import math

from exportgate.metrics.measure import Measure, Metric
from exportgate.metrics.token_choice import TokenChoice

TIE_GAP = Metric("tie_gap")
# A token that is this many times less likely than the best is in doubt, whatever the rounding.
TIE_ODDS = 20


def near_tie(choice: TokenChoice, error_limit: float) -> Measure:
    """Return a token's gap to the best with its limit, given the limit on the error of any one score.

    A token from the less likely half of the vocabulary is never a near-tie.
    """
    # Each of the two scores may be off by the limit.
    limit = min(2 * error_limit, choice.median_gap / choice.unit)
    doubt = min(choice.median_gap / 2, math.log(TIE_ODDS)) / choice.unit
    return Measure(TIE_GAP, choice.gap / choice.unit, limit, "a near-tie", doubt)
