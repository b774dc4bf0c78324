"""What keeps a large model's weights out of memory."""

from dataclasses import replace

import psutil
import pytest
import torch
import transformers

from exportgate.core.errors import GateError
from exportgate.sources import free_space
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.pretrained import load_model


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=300, tie_word_embeddings=True))
    model.bfloat16().save_pretrained(folder := tmp_path_factory.mktemp("streamed"))
    return Checkpoint(folder, "")


@pytest.mark.parametrize(("room", "in_memory"), [(0, 0), (4 * (300 + 256) * 256, 2)], ids=["none fit", "two fit"])
def test_a_streamed_model_has_the_matrices_that_do_not_fit_in_files(room, in_memory, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("exportgate.sources.streaming.streamed_bytes_in_memory", lambda: room)
    usual, streamed = (load_model(replace(checkpoint, spill=each), "AutoModelForCausalLM") for each in (None, tmp_path))
    maps = (each.addr for each in psutil.Process().memory_maps(grouped=False) if each.path.startswith(str(tmp_path)))
    starts = {int(span.partition("-")[0], 16) for span in maps}
    assert len({each.data_ptr() for each in streamed.parameters() if each.dim() > 1} - starts) == in_memory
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


def test_a_container_has_only_what_its_processes_have_left(monkeypatch):
    files = {"/sys/fs/cgroup/memory.max": "1000\n", "/sys/fs/cgroup/memory.stat": "anon 300\nfile 600\n"}
    monkeypatch.setattr("exportgate.core.hardware._read_if_present", files.get)
    assert free_space.streamed_bytes_in_memory() == 1000 - 300 - 350
    monkeypatch.setenv(free_space.STREAM, "1")
    assert free_space.streamed_bytes_in_memory() == 0
