"""Whether a second model is worse than a first, from their differences on the same inputs."""

from collections.abc import Sequence

import numpy as np

from exportgate.core.arrays import Array

# Each of the two tests, of the score and of the classes, calls an equally good model worse at most this often.
SIGNIFICANCE = 0.025
_PERMUTATIONS = 9999
_PERMUTATIONS_AT_ONCE = 500


def p_value_of_drop(differences: Array) -> float:
    """Return how likely so low a sum of differences would be, if each were as likely to have gone the other way.

    Where every input is simply right or wrong, this is McNemar's exact test, on one side.
    """
    changed = differences[differences != 0].astype(np.float64)
    if not (changed < 0).any():
        return 1.0
    # It takes a second to import, and most runs have nothing to test.
    from scipy import stats

    if np.ptp(np.abs(changed)) == 0:
        return float(stats.binom.cdf((changed > 0).sum(), len(changed), 0.5))
    result = stats.permutation_test(
        (changed,),
        np.sum,
        permutation_type="samples",
        alternative="less",
        n_resamples=_PERMUTATIONS,
        batch=_PERMUTATIONS_AT_ONCE,
        random_state=0,
    )
    return float(result.pvalue)


def significance_among(changed_counts: Sequence[int]) -> float:
    """Return the p-value under which one of several tests is significant, given how many inputs changed in each.

    This is Bonferroni's rule with Tarone's refinement: a test with too few changes to ever be significant is not
    counted. So a small class that collapses is not hidden by a hundred in which nothing happened.
    """
    least_p_values = 0.5 ** np.asarray(changed_counts, float)
    test_count = 1
    while (least_p_values <= SIGNIFICANCE / test_count).sum() > test_count:
        test_count += 1
    return SIGNIFICANCE / test_count
