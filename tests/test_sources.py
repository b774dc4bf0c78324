"""Checkpoints as they come, and cells that cannot be built."""

import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from tests import gate

BROKEN_BACKENDS = """
import os
from dataclasses import replace
from exportgate import Target
from exportgate import builtin_target

ONNX = builtin_target("onnx")

def crash(job):
    os.abort()

def pytest_exportgate_targets():
    return [Target("crashing", crash, ONNX.runtime), replace(ONNX, name="absent", requires=("no-such-library",))]
"""
NO_CONNECTIONS = """
import sys
def watch(event, arguments):
    if event == "socket.getaddrinfo" or (event == "socket.connect" and isinstance(arguments[1], tuple)):
        open({marker!r}, "w").write(repr(arguments))
        raise OSError("no connections")
sys.addaudithook(watch)
"""
REMOTE_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({marker!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


class Armed:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return self.marker.touch, ()


def edit_weights(folder, change):
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def with_remote_code(folder, marker):
    (folder / "own.py").write_text(REMOTE_CODE.format(marker=str(marker)))
    config = json.loads((folder / "config.json").read_bytes())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture(scope="module")
def troubled(tmp_path_factory, store, llama_checkpoint):
    import torch
    from transformers import AutoModelForCausalLM

    folder = tmp_path_factory.mktemp("troubled")
    names = ["headless", "truncated", "blank", "poisoned", "untrusted", "trusted", "sharded"]
    names += ["pointer", "unconfigured", "pickled", "armed", "bare"]
    copies = {name: shutil.copytree(llama_checkpoint, folder / name) for name in names}
    edit_weights(copies["headless"], lambda weights: weights.pop("lm_head.weight"))
    edit_weights(copies["blank"], lambda weights: weights["lm_head.weight"].fill(0))
    edit_weights(copies["poisoned"], lambda weights: weights["model.norm.weight"].fill(float("nan")))
    (copies["truncated"] / "model.safetensors").write_bytes(
        (llama_checkpoint / "model.safetensors").read_bytes()[:9999]
    )
    with_remote_code(copies["untrusted"], folder / "ran-untrusted")
    with_remote_code(copies["trusted"], folder / "ran-trusted")
    (copies["sharded"] / "model.safetensors").unlink()
    AutoModelForCausalLM.from_pretrained(llama_checkpoint).bfloat16().save_pretrained(
        copies["sharded"], max_shard_size="60KB"
    )
    (copies["pointer"] / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n")
    (copies["unconfigured"] / "config.json").unlink()
    weights = {name: torch.tensor(value) for name, value in load_file(llama_checkpoint / "model.safetensors").items()}
    for name, extra in (("pickled", {}), ("armed", {"x": Armed(folder / "ran-pickle")})):
        (copies[name] / "model.safetensors").unlink()
        torch.save(weights | extra, copies[name] / "pytorch_model.bin")
    (copies["bare"] / "generation_config.json").unlink()
    settings = json.loads((copies["bare"] / "tokenizer_config.json").read_bytes())
    (copies["bare"] / "tokenizer_config.json").write_text(json.dumps(settings | {"pad_token": None}))
    text = 'targets = ["safetensors"]\n'
    for name in names:
        text += f'[models.{name}]\nsource = "{name}"\ntrust_remote_code = {str(name == "trusted").lower()}\n'
    text += '[models.unfetched]\nsource = "nobody/nothing"\n[models.misspelt]\nminiature = "lama"\n'
    text += '[models.backends]\nminiature = "llama"\ntargets = ["crashing", "absent", "safetensors"]\n'
    (gate.write_matrix(folder, text) / "conftest.py").write_text(BROKEN_BACKENDS)
    (folder / "sitecustomize.py").write_text(NO_CONNECTIONS.format(marker=str(folder / "connected")))
    environment = {"HF_HUB_OFFLINE": "1", "HF_MODULES_CACHE": str(folder / "modules"), "PYTHONPATH": str(folder)}
    return folder, gate.run(
        folder,
        f"--store={store}",
        "-k",
        "test_prompt or test_padded_batch or test_generation_settings",
        environment=environment,
    )


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("headless/safetensors", "lacks 1 of the model's weights, such as lm_head.weight"),
        ("truncated/safetensors", "Check that its weights are whole files"),
        ("pointer/safetensors", "Run `git lfs pull`"),
        ("unconfigured/safetensors", "has no config.json"),
        ("armed/safetensors", "so it is not opened"),
        ("blank/safetensors", "every token the same score"),
        ("poisoned/safetensors", "own output is not finite"),
        ("untrusted/safetensors", "set trust_remote_code = true"),
        ("unfetched/safetensors", "Cannot fetch nobody/nothing: it is not cached"),
        ("misspelt/safetensors", "Did you mean 'llama'"),
        ("backends/crashing", "crashed (SIGABRT) while exporting crashing"),
        ("backends/absent", "needs no-such-library. Run: pip install 'onnx"),
    ],
)
def test_a_cell_that_cannot_run_is_one_error_with_its_cure(troubled, cell, message):
    _, outcome = troubled
    first, *others = outcome.cells[cell]["checks"]
    assert (outcome.code, outcome.cells[cell]["status"], first["status"]) == (1, "error", "error")
    assert message in first["message"]
    assert {check["status"] for check in others} == {"skipped"}
    assert "Traceback" not in outcome.output


@pytest.mark.parametrize(
    "cell", [f"{name}/safetensors" for name in ("sharded", "pickled", "bare", "trusted", "backends")]
)
def test_the_other_cells_still_run(troubled, cell):
    assert troubled[1].cells[cell]["status"] == "passed", troubled[1].output


def test_remote_code_runs_only_where_it_is_trusted_and_a_pickles_never(troubled):
    assert [marker.name for marker in troubled[0].glob("ran-*")] == ["ran-trusted"]


def test_offline_no_process_tries_to_connect(troubled):
    assert not (troubled[0] / "connected").exists()
