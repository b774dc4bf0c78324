"""The files are valid, self-contained and as promised."""

import pytest

from exportgate.judge.consistency import moved_copy_answers_alike
from exportgate.judge.files import companions, graphs
from exportgate.judge.files.extra_graphs import extra_graphs_answer_alike, may_have_extra_graphs
from exportgate.judge.files.signature import signature_as_promised
from exportgate.judge.files.weights import weights_stored_once
from exportgate.judge.proving import Prove
from exportgate.plan import asks
from exportgate.plan.claims import claim
from exportgate.probes.groups import Probes

pytestmark = pytest.mark.artifact
# The aspects of a folder that are compared with the source's, by the names that `ReadSettings` takes.
PREPARATION = ("tokenizer", "processor", "labels", "pooling", "sentence-transformers settings")
GENERATION = ("generation settings",)


@claim(asks.MOVED_COPY)
def test_self_contained(prove: Prove) -> None:
    """A copy of the files, in another place, answers as they do here."""
    prove(graphs.files_in_place)
    prove(moved_copy_answers_alike)


@claim(asks.RUNTIME_SETTINGS)
def test_valid(prove: Prove) -> None:
    """The format's own validator accepts it, and its runtime loads it."""
    prove(graphs.is_valid)


def test_signature(prove: Prove) -> None:
    """Its inputs, outputs, opset and metadata are those that the target promises and the source's config implies."""
    prove(signature_as_promised)
    prove(companions.held_settings, "model")


def test_no_randomness(prove: Prove) -> None:
    """No node draws random numbers, not even one that this runtime's optimiser would delete."""
    prove(graphs.draws_no_random_numbers)


@claim(asks.RUNTIME_SETTINGS)
def test_precision(prove: Prove) -> None:
    """It is stored and run in the precision that it claims, on the device that it is for."""
    prove(graphs.has_claimed_precision)


def test_weights_stored_once(prove: Prove) -> None:
    """Tied weights are not there twice, and the weight files hold nothing else."""
    prove(weights_stored_once)


@claim(asks.settings_of(*PREPARATION))
def test_tokenizer(prove: Prove) -> None:
    """The tokenizer, processor, labels and config in its folder prepare input, and read output, as the source's do."""
    prove(companions.preparation_agrees, PREPARATION)


@claim(asks.settings_of(*GENERATION))
def test_generation_settings(prove: Prove) -> None:
    """Every setting in its folder that can change what is generated is the source's."""
    prove(companions.generation_agrees, GENERATION)


@claim(asks.probes_only("padded", "decode", "chunks", "padded_decode", "reordered"), only_for=may_have_extra_graphs)
def test_extra_graphs(probes: Probes, prove: Prove) -> None:
    """The graphs that its folder holds only for serving libraries answer as the checked graphs do."""
    prove(extra_graphs_answer_alike, probes.among(sorted(probes.groups)))
