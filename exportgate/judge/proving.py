"""The `prove` fixture of suites/, which joins a judging function to the rounds of requests that it needs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec

from exportgate.judge.evidence import Evidence
from exportgate.plan.answers import Answers, Settle

P = ParamSpec("P")


@dataclass(frozen=True)
class Prove:
    """Runs judging functions for one check, and gathers their evidence."""

    # An ArtifactSetup or an EndpointSetup, as the claim's `about` says.
    setup: Any
    settle: Settle
    # The evidence of the whole check, which may prove several things.
    evidence: Evidence

    def __call__(
        self, judge: Callable[Concatenate[Any, Answers, P], Evidence], *arguments: P.args, **named: P.kwargs
    ) -> None:
        """Add what a judging function finds to the check's evidence, and fail if it finds a problem."""
        found = self.settle(lambda answers: judge(self.setup, answers, *arguments, **named))
        require_no_problem(found, self.evidence)


def require_no_problem(found: Evidence, of_the_check: Evidence) -> None:
    """Add what was found to a check's evidence, and raise its problems as one AssertionError."""
    of_the_check.merge(found)
    if found.problems:
        raise AssertionError("\n".join(found.problems))
