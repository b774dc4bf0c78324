"""What keeps a large model's weights out of memory, and its answers off the disk."""

from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch
import transformers
from safetensors.torch import save_file

from exportgate.core.errors import GateError
from exportgate.metrics.comparison import compare
from exportgate.models.graph.recording import generated
from exportgate.pipelines.token_plan import TokenPlan
from exportgate.run import answer_files
from exportgate.sources import free_space
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.pretrained import load_model


@pytest.mark.parametrize(("after", "small"), [(lambda x: x, True), (lambda x: x / 8, True), (np.tanh, False)])
def test_logits_are_stored_as_states_only_where_those_give_them_back(tmp_path, after, small):
    torch.manual_seed(0)
    head, embedding = torch.randn(2, 9000, 32).bfloat16()
    save_file({"lm_head.weight": head.clone(), "embed.weight": embedding.clone()}, tmp_path / "model.safetensors")
    answer = generated(TokenPlan.of([1]), after((torch.randn(20, 32) @ head.float().T).numpy()), False)
    answer_files.save(answer, tmp_path / "answer.npz", tmp_path)
    found = answer_files.load(tmp_path / "answer.npz", tmp_path)
    assert ((tmp_path / "answer.npz").stat().st_size < answer.logits.nbytes / 10) == small
    assert compare(found, answer).errors.max() <= 3e-5 * small
    assert (found.extras, found.labels.tolist()) == ({}, answer.labels.tolist())


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=300, tie_word_embeddings=True))
    model.bfloat16().save_pretrained(folder := tmp_path_factory.mktemp("streamed"))
    return Checkpoint(folder, "")


def test_a_streamed_model_has_its_matrices_in_files_and_the_same_answers(checkpoint, tmp_path):
    usual, streamed = (load_model(replace(checkpoint, spill=each), "AutoModelForCausalLM") for each in (None, tmp_path))
    maps = (each.addr for each in psutil.Process().memory_maps(grouped=False) if each.path.startswith(str(tmp_path)))
    starts = {int(span.partition("-")[0], 16) for span in maps}
    assert {each.data_ptr() for each in streamed.parameters() if each.dim() > 1} <= starts
    assert torch.equal(*(model(torch.arange(9)[None]).logits for model in (usual, streamed)))
    assert not list(tmp_path.iterdir())


def test_only_a_model_that_would_fill_the_memory_is_streamed(checkpoint, tmp_path, monkeypatch):
    assert free_space.placed(checkpoint, tmp_path).spill is None
    monkeypatch.setattr("exportgate.core.hardware.free_memory", lambda: 1_000_000)
    assert free_space.placed(checkpoint, tmp_path).spill == tmp_path
    # A second run has only what the first one's export has left.
    room = 2.1 * (checkpoint.folder / "model.safetensors").stat().st_size
    monkeypatch.setattr("shutil.disk_usage", lambda _: psutil.disk_usage("/")._replace(free=room))
    assert free_space.placed(checkpoint, tmp_path).spill == tmp_path
    room = 9
    with pytest.raises(GateError, match=r"of memory is free.*free in the store"):
        free_space.placed(checkpoint, tmp_path)
