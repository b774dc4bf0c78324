"""Read back from its files, the artifact's weights are the checkpoint's."""

import pytest

from exportgate.checks.audit import Audit
from exportgate.checks.judge import Judge

pytestmark = pytest.mark.weights


def test_weights_match(audit: Audit, judge: Judge) -> None:
    """The matrices that the task needs are there, and each row is the checkpoint's, or a fair rounding of it."""
    judge.record(matched_share=audit.matched_share())
    judge.assert_none(audit.wrong_weights())
