"""The files are valid, self-contained and as promised."""

import pytest

from exportgate.checks.audit import Audit
from exportgate.checks.claims import claim
from exportgate.checks.companions import Companions
from exportgate.checks.extra_graphs import ExtraGraphJudge, may_have_extra_graphs
from exportgate.checks.judge import Judge
from exportgate.probes.groups import Probes
from exportgate.run.runner import Runner

pytestmark = pytest.mark.artifact


def test_self_contained(runner: Runner, probes: Probes, audit: Audit, judge: Judge) -> None:
    """A copy of the files, in another place, answers as they do here."""
    judge.assert_none(audit.misplaced_files())
    with runner.moved(audit.scratch) as copy:
        elsewhere = copy.replay(probes.smallest)
    judge.assert_same(probes.smallest, runner.replay(probes.smallest), elsewhere, "a moved copy")


def test_valid(audit: Audit, judge: Judge) -> None:
    """The format's own validator accepts it, and its runtime loads it."""
    judge.assert_none(audit.format_problems())


def test_signature(audit: Audit, judge: Judge) -> None:
    """Its inputs, outputs and opset are those that the target promises and the source's config implies."""
    judge.assert_none(audit.signature_problems())


def test_no_randomness(audit: Audit, judge: Judge) -> None:
    """No node draws random numbers, not even one that this runtime's optimiser would delete."""
    judge.assert_none(audit.randomness())


def test_precision(audit: Audit, judge: Judge) -> None:
    """It is stored and run in the precision that it claims, on the device that it is for."""
    judge.assert_none(audit.precision_problems())


def test_weights_stored_once(audit: Audit, judge: Judge) -> None:
    """Tied weights are not there twice, and the weight files hold nothing else."""
    judge.assert_within(*audit.weight_measures())


def test_tokenizer(companions: Companions, judge: Judge) -> None:
    """The tokenizer, processor and labels in its folder prepare input, and read output, as the source's do."""
    aspects = "tokenizer", "processor", "labels", "pooling", "sentence-transformers settings"
    judge.note(companions.source_note(*aspects))
    judge.assert_none(companions.differences(*aspects))


def test_generation_settings(companions: Companions, judge: Judge) -> None:
    """Every setting in its folder that can change what is generated is the source's."""
    judge.assert_none(companions.differences("generation settings"))


@claim(fed="padded decode chunks padded_decode reordered", only_for=may_have_extra_graphs)
def test_extra_graphs(extra_graphs: ExtraGraphJudge, probes: Probes) -> None:
    """The graphs that its folder holds only for serving libraries answer as the checked graphs do."""
    extra_graphs.assert_match_checked_graphs(probes.among(sorted(probes.groups)))
