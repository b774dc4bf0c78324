"""A streamed reference takes its inputs through the model together, and answers as if it took each alone."""

import gc
import threading
import weakref
from collections import Counter
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from transformers.pytorch_utils import Conv1D

from exportgate.core.precision import Rounding
from exportgate.miniatures.miniature import write_miniature
from exportgate.models.pytorch.drafts import reply_from_draft
from exportgate.models.pytorch.joint_passes import Job, attempt_jointly, in_groups
from exportgate.models.pytorch.study import study
from exportgate.models.source import SourceModel
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import PAD, TokenPlan
from exportgate.plan.probe_requests import Feed
from exportgate.plan.sides import REFERENCE
from exportgate.run.answer_files import load_result
from exportgate.run.answering import store_jointly
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks import TASKS
from tests import gate
from tests.catalogue.backends import CATALOGUE

pytestmark = pytest.mark.exports
TASK = TASKS["text-generation"]
IN_BLOCKS = Rounding("int4", 32, "int8-block")
OWN_PASSES = [
    Probe("padded", plan=TokenPlan.of([PAD, PAD, 5, 6, 7], [8, 9, 10, 11, 12], last_steps=[1, 2])),
    Probe("reordered", plan=replace(TokenPlan.of([20, 21, 22], [23, 24, 25], last_steps=[1]), reorder=(1, 1))),
    Probe("generated", plan=replace(TokenPlan.of([30, 31, 32]), generate=5)),
    Probe("one token", plan=TokenPlan.of([40])),
]
SHARED_PASSES = [Probe("long", plan=TokenPlan.of(range(50, 120))), Probe("short", plan=TokenPlan.of(range(50, 60)))]


@pytest.fixture(scope="module")
def miniature(tmp_path_factory):
    @cache
    def source(model_type):
        write_miniature(model_type, TASK.name, folder := tmp_path_factory.mktemp(model_type))
        checkpoint = Checkpoint(folder, "")
        return SourceModel(TASK, checkpoint, study(TASK, checkpoint, None))

    return source


def count_products(model):
    """Return how often each linear layer multiplies from now on."""
    counts = Counter()
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear | Conv1D):

            def counted(vectors, name=name, multiply=layer.forward):
                counts[name] += 1
                return multiply(vectors)

            layer.forward = counted
    return counts


def stored_jointly(reference, folder, own, shared=()):
    own_paths = {Feed(REFERENCE, probe): folder / f"{probe.name}.npz" for probe in own}
    shared_paths = {Feed(REFERENCE, probe, shared=True): folder / f"{probe.name}.npz" for probe in shared}
    store_jointly(reference, own_paths, shared_paths)
    paths = own_paths | shared_paths
    return {request.probe: load_result(request, path) for request, path in paths.items() if path.exists()}


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma4_text", "mixtral"])
def test_each_answer_is_that_of_its_probe_alone(miniature, model_type, tmp_path):
    reference = miniature(model_type).reference()
    together = stored_jointly(reference, tmp_path, OWN_PASSES, SHARED_PASSES)
    for probe in [*OWN_PASSES, *SHARED_PASSES]:
        alone = reference.answer(probe)
        np.testing.assert_allclose(together[probe].logits, alone.logits, atol=1e-4 * alone.logits.std())
        np.testing.assert_array_equal(together[probe].tokens, alone.tokens)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma4_text"])
def test_each_weight_is_read_once_for_all_the_probes(miniature, model_type, tmp_path):
    reference = miniature(model_type).reference()
    counts = count_products(reference.model)
    own = [Probe(f"row {start}", plan=TokenPlan.of(range(start, 2 * start))) for start in range(1, 9)]
    assert len(stored_jointly(reference, tmp_path, own, SHARED_PASSES)) == 10
    assert set(counts.values()) == {1}


def test_a_probe_that_fails_is_left_undone_and_spoils_no_other(miniature, tmp_path):
    reference, threads = miniature("llama").reference(), threading.active_count()
    unknown_id = Probe("unknown id", plan=TokenPlan.of([5, 6, 10**6], last_steps=[1]))
    assert set(stored_jointly(reference, tmp_path, [unknown_id, *OWN_PASSES])) == set(OWN_PASSES)
    assert threading.active_count() == threads
    # The model is as it was, and needs no job to run.
    assert reference.answer(OWN_PASSES[0]).is_finite


def test_a_job_that_has_ended_holds_no_cache_until_the_next_collection(miniature):
    own = miniature("llama").reference().on_same_weights()
    own.answer(OWN_PASSES[0])
    session = weakref.ref(own.loop.sessions["model"])
    gc.disable()
    try:
        del own
        assert session() is None
    finally:
        gc.enable()


def test_jobs_take_turns_where_memory_holds_only_some(miniature, monkeypatch):
    model = miniature("llama").reference().model
    counts = count_products(model)
    monkeypatch.setattr("exportgate.core.hardware.free_memory", lambda with_swap: 1)
    attempt_jointly(model, [Job(lambda: model(torch.tensor([[1, 2]])), tokens=2, steps=1)] * 3)
    assert set(counts.values()) == {3}


def test_jobs_of_many_steps_share_a_group():
    sizes = [(60, 1), (30, 9), (500, 1), (40, 1), (30, 5)]
    groups = in_groups([Job(print, tokens, steps) for tokens, steps in sizes], most_tokens=100)
    assert [[(job.tokens, job.steps) for job in group] for group in groups] == [
        [(30, 9), (30, 5), (40, 1)],
        [(500, 1)],
        [(60, 1)],
    ]


@pytest.mark.parametrize("wrong_from", [0, 3, 8])
def test_a_reply_from_a_draft_is_the_generated_one_up_to_where_the_draft_is_wrong(miniature, wrong_from):
    reference = miniature("llama").reference()
    prompt = Probe("", plan=replace(TokenPlan.of([30, 31, 32]), generate=8))
    generated = reference.answer(prompt)
    right = generated.labels.tolist()
    assert len(right) == 8
    draft = (*right[:wrong_from], *(token + 1 for token in right[wrong_from:]))
    drafted = reply_from_draft(reference.loop, prompt, draft)
    assert drafted.labels.tolist() == right[: wrong_from + 1]
    np.testing.assert_allclose(drafted.logits, generated.logits[: wrong_from + 1], atol=1e-4)
    np.testing.assert_array_equal(drafted.where, generated.where[: wrong_from + 1])


def test_a_reply_from_a_draft_ends_at_an_end_token(miniature):
    source = miniature("llama")
    prompt = Probe("", plan=replace(TokenPlan.of([30, 31, 32]), generate=8))
    draft = tuple(source.reference().answer(prompt).labels.tolist())
    decoder = replace(source.facts.decoder, stop_ids=(draft[2],))
    reference = replace(source, facts=replace(source.facts, decoder=decoder)).reference()
    generated = reference.answer(prompt)
    assert len(generated.labels) <= 3
    np.testing.assert_array_equal(reply_from_draft(reference.loop, prompt, draft).tokens, generated.tokens)


@pytest.mark.parametrize("rounding", [IN_BLOCKS, Rounding("bf16", activations="bf16")])
def test_a_reference_that_is_rounded_in_place_is_the_twin(miniature, rounding):
    source, probe = miniature("llama"), OWN_PASSES[0].with_plan(outputs=("hidden.1",))
    reference = source.reference()
    unrounded = reference.answer(probe)
    in_place, fresh = reference.rounded(rounding).answer(probe), source.reference(rounding).answer(probe)
    np.testing.assert_array_equal(in_place.logits, fresh.logits)
    np.testing.assert_array_equal(in_place.extras["hidden.1"], fresh.extras["hidden.1"])
    assert not np.allclose(in_place.logits, unrounded.logits, atol=1e-3)


AS_IF_LARGE = """
import os
from exportgate.plan import pairing
from exportgate.workers.worker import Worker

os.environ["EXPORTGATE_STREAM"] = "1"
pairing.LARGE_MODEL = 0
request = Worker._request

def logged(self, doing, call):
    with open("calls.txt", "a") as file:
        print(getattr(call.function, "__name__", ""), file=file)
    return request(self, doing, call)

Worker._request = logged
"""


def run_as_if_large(folder, *arguments):
    """Run on a store of its own, in which no answer waits, and return the outcome and what the workers were asked."""
    with (folder / "conftest.py").open("a") as file:
        file.write(AS_IF_LARGE)
    outcome = gate.run(folder, "--no-diagnosis", *arguments)
    return outcome, Counter((folder / "calls.txt").read_text().split())


def test_a_large_streamed_source_is_loaded_twice_for_a_whole_verdict(llama_checkpoint, tmp_path):
    text = f"[models.m]\nsource = '{llama_checkpoint}'\ntargets = ['onnx-int8']\n"
    outcome, calls = run_as_if_large(gate.write_matrix(tmp_path, text), "-k", "not test_within_budget")
    assert outcome.code == 0, outcome.output
    # The source and its exact twin, each with a twin that is rounded from it. No input is left to go alone.
    assert (calls["load_reference"], calls["rounded"], calls["store_jointly"], calls["store_one"]) == (2, 2, 4, 0)


def test_a_wrong_token_is_caught_from_a_draft(llama_checkpoint, llama_onnx, tmp_path):
    fault = next(fault for fault in CATALOGUE if fault.name == "head-favours-token")
    fault.plant(llama_onnx, tmp_path / "faulty")
    text = f"[models.m]\nsource = '{llama_checkpoint}'\ntargets = []\n"
    text += f"artifacts.faulty.path = 'faulty'\nartifacts.sound.path = '{llama_onnx}'\n"
    outcome, _ = run_as_if_large(gate.write_matrix(tmp_path, text), "-k", "test_greedy_generation")
    assert (outcome.failed("m/faulty"), outcome.failed("m/sound")) == ({"test_greedy_generation"}, set())
    assert outcome.check("m/sound", "test_greedy_generation")["status"] == "passed"
    # An answer's file is named after its prompt and its draft. The two artifacts drafted different replies to one.
    drafted = (tmp_path / "artifacts").glob(".store/answers/*/*.draft-*")
    drafts_by_prompt = Counter((file.parent, file.name.partition(".")[0]) for file in drafted)
    assert max(drafts_by_prompt.values()) == 2
