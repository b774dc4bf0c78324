"""What keeps a large model's weights out of memory."""

from dataclasses import replace

import psutil
import pytest
import torch
import transformers

from exportgate.core.errors import GateError
from exportgate.make.quantising.differentiable import DifferentiableModel
from exportgate.make.quantising.sensitivity import measure_sensitivity
from exportgate.models.pytorch.study import study
from exportgate.models.source import SourceModel
from exportgate.pipelines.items import PromptItem
from exportgate.sources import free_space
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.pretrained import load_model
from exportgate.tasks import TASKS


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=300, tie_word_embeddings=True))
    model.bfloat16().save_pretrained(folder := tmp_path_factory.mktemp("streamed"))
    return Checkpoint(folder, "")


def matrices_in_memory(model, spill):
    maps = (each.addr for each in psutil.Process().memory_maps(grouped=False) if each.path.startswith(str(spill)))
    starts = {int(span.partition("-")[0], 16) for span in maps}
    return len({each.data_ptr() for each in model.parameters() if each.dim() > 1} - starts)


def source_of(checkpoint):
    task = TASKS["text-generation"]
    return SourceModel(task, checkpoint, study(task, checkpoint, None))


@pytest.mark.parametrize(("room", "in_memory"), [(0, 0), (4 * (300 + 256) * 256, 2)], ids=["none fit", "two fit"])
def test_a_streamed_model_has_the_matrices_that_do_not_fit_in_files(room, in_memory, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("exportgate.sources.streaming.streamed_bytes_in_memory", lambda: room)
    usual, streamed = (load_model(replace(checkpoint, spill=each), "AutoModelForCausalLM") for each in (None, tmp_path))
    assert matrices_in_memory(streamed, tmp_path) == in_memory
    assert torch.equal(*(model(torch.arange(9)[None]).logits for model in (usual, streamed)))
    assert not list(tmp_path.iterdir())


def test_a_streamed_model_leaves_all_the_memory_to_its_calibration(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("exportgate.sources.streaming.streamed_bytes_in_memory", lambda: 10**12)
    source = replace(source_of(checkpoint), checkpoint=replace(checkpoint, spill=tmp_path))
    assert matrices_in_memory(DifferentiableModel(source)._model, tmp_path) == 0


def test_a_table_that_is_only_looked_up_does_not_lengthen_calibration(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=3000, tie_word_embeddings=False)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    model = DifferentiableModel(source_of(Checkpoint(tmp_path, "")))
    ten_tokens = PromptItem("ids", own=True, opening=tuple(range(10)))
    measurement = measure_sensitivity(model, [ten_tokens] * 30, vectors=100, tell=print)
    assert len(measurement.items) == 10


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


def test_a_container_has_only_what_its_processes_have_left(monkeypatch):
    files = {"/sys/fs/cgroup/memory.max": "1000\n", "/sys/fs/cgroup/memory.stat": "anon 300\nfile 600\n"}
    monkeypatch.setattr("exportgate.core.hardware._read_if_present", files.get)
    assert free_space.streamed_bytes_in_memory() == 1000 - 300 - 350
    monkeypatch.setenv(free_space.STREAM, "1")
    assert free_space.streamed_bytes_in_memory() == 0
