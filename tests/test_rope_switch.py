"""At the RoPE switch, our loop, the folder and the card's lines do with the cache what `generate()` does."""

import json
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch

from exportgate.miniatures.miniature import write_miniature
from exportgate.miniatures.sizes import ROPE_SWITCH
from exportgate.models.clients import CLIENTS
from exportgate.models.clients.interpreters import interpreter
from exportgate.models.pytorch.loading import load_model
from exportgate.models.pytorch.study import study
from exportgate.models.source import SourceModel
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import PAD, TokenPlan
from exportgate.samples import texts
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.pretrained import load_tokenizer
from exportgate.tasks import TASKS
from tests import gate

TASK, GENAI = TASKS["text-generation"], "onnxruntime-genai"
# Where released checkpoints have their switch.
RELEASED = 4096
COSTLY = pytest.mark.skipif(not gate.ALL, reason="only in make test-all")
# What each client's lines leave behind: the length of the prompt, and the whole sequence.
RESULTS = {
    GENAI: "[len(ids), generator.get_sequence(0).tolist()]",
    "optimum": "[start, ids[0].tolist()]",
    "openvino-genai": "[len(prompt), prompt + reply]",
}


def save_with_longrope(folder, model_type, switch=ROPE_SWITCH):
    write_miniature(model_type, TASK.name, folder)
    config = json.loads((folder / "config.json").read_bytes())
    config["max_position_embeddings"] = 32 * switch
    config["original_max_position_embeddings"] = switch
    config["rope_parameters"] = {
        "rope_type": "longrope",
        "rope_theta": 10000.0,
        "original_max_position_embeddings": switch,
        "short_factor": [1.0] * 8,
        "long_factor": [1.5 + index for index in range(8)],
    }
    if model_type == "phimoe":
        config["rope_parameters"] |= {"short_mscale": 1.0, "long_mscale": 1.3}
    (folder / "config.json").write_text(json.dumps(config))
    return Checkpoint(folder, "")


def studied(checkpoint):
    return SourceModel(TASK, checkpoint, study(TASK, checkpoint, None))


def generate(checkpoint, rows, count, use_cache=True):
    """Return the sequences and the logits [row, step, vocabulary] of transformers' own loop, with no end token."""
    ids = torch.tensor(rows)
    settings = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    result = load_model(TASK, checkpoint).generate(
        ids.clamp(min=0), attention_mask=(ids != PAD).long(), max_new_tokens=count, use_cache=use_cache, **settings
    )
    return result.sequences.tolist(), torch.stack(result.logits, 1).numpy()


@pytest.fixture(scope="module")
def phi3(tmp_path_factory):
    return studied(save_with_longrope(tmp_path_factory.mktemp("phi3"), "phi3"))


@pytest.mark.parametrize(
    ("model_type", "recomputes_past", "use_cache"),
    [
        ("phi3", ROPE_SWITCH, True),
        pytest.param("phimoe", ROPE_SWITCH, True, marks=COSTLY),
        # transformers 5.27 drops this type's cache and then feeds only the last token, so it is right only uncached.
        pytest.param("phi4_multimodal", ROPE_SWITCH, False, marks=COSTLY),
        ("llama", None, True),
    ],
)
def test_the_reference_decodes_as_generate_does(tmp_path, model_type, recomputes_past, use_cache):
    source = studied(save_with_longrope(tmp_path, model_type))
    assert source.facts.decoder.recomputes_past == recomputes_past
    prompt = source.facts.decoder.passage[: ROPE_SWITCH - 3]
    (sequence,), (logits,) = generate(source.checkpoint, [prompt], 10, use_cache)
    answer = source.reference().answer(Probe("", plan=TokenPlan.of(sequence[:-1], last_steps=[1] * 9, keep=999)))
    np.testing.assert_allclose(answer.logits[-10:], logits, atol=1e-4)


@pytest.mark.parametrize("length", [ROPE_SWITCH - 6, ROPE_SWITCH, ROPE_SWITCH + 1])
def test_its_reply_is_that_of_generate(phi3, length):
    prompt = phi3.facts.decoder.passage[:length]
    answer = phi3.reference().answer(Probe("", plan=replace(TokenPlan.of(prompt), generate=12)))
    (sequence,), _ = generate(phi3.checkpoint, [prompt], 12)
    assert answer.labels.tolist() == sequence[length:]


def test_a_padded_batch_crosses_together(phi3):
    passage = phi3.facts.decoder.passage
    prompts = [passage[: ROPE_SWITCH - 2], (PAD,) * 30 + passage[: ROPE_SWITCH - 32]]
    sequences, logits = generate(phi3.checkpoint, prompts, 8)
    rows = [(*prompt, *sequence[len(prompt) : -1]) for prompt, sequence in zip(prompts, sequences, strict=True)]
    found = phi3.reference().last_logits(Probe("", plan=TokenPlan.of(*rows, last_steps=[1] * 7)))
    np.testing.assert_allclose(np.stack(found, 1), logits, atol=1e-4)


@COSTLY
def test_a_model_without_a_switch_keeps_its_cache(tmp_path):
    write_miniature("phi4_multimodal", TASK.name, tmp_path)
    assert studied(Checkpoint(tmp_path, "")).facts.decoder.recomputes_past is None


def run_gate(folder, store, switch, targets, clients, checks):
    checkpoint = save_with_longrope(folder / "checkpoint", "phi3", switch)
    text = f'[models.phi{switch}]\nsource = "checkpoint"\ntargets = {json.dumps(targets)}\n'
    gate.write_matrix(folder, text + f"clients = {json.dumps(clients)}\n")
    return checkpoint, gate.run(folder, f"--store={store}", "-k", checks)


def assert_card_crosses_as_generate_does(checkpoint, artifact, client, switch):
    """Run the card's lines for `client` on a prompt that ends a few tokens before the switch."""
    tokenizer = load_tokenizer(checkpoint.folder, False)
    text = " ".join(re.findall(r"\w+", texts.PASSAGE) * 9)
    # All but optimum's lines put the chat template around it.
    room = switch - 4 if client == "optimum" else switch - 22
    text = tokenizer.decode(tokenizer(text)["input_ids"][1:room])
    lines = re.search(rf"(?s)### {client}\n.*?```python\n(.*?)```", (artifact / "README.md").read_text())[1]
    lines = lines.replace("Hello", text) + f"print({RESULTS[client]})"
    result = subprocess.run([interpreter(CLIENTS[client]), "-I", "-c", lines], cwd=artifact, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    start, sequence = json.loads(result.stdout.splitlines()[-1])
    assert start < switch < len(sequence) - 8
    assert [sequence] == generate(checkpoint, [sequence[:start]], len(sequence) - start)[0]


@pytest.fixture(scope="module")
def released(tmp_path_factory, store):
    return run_gate(tmp_path_factory.mktemp("released"), store, RELEASED, ["onnx"], [GENAI], "test_client_answers")


def test_onnxruntime_genai_serves_our_folder_across_the_switch(released):
    _, outcome = released
    assert outcome.code == 0, outcome.output


@COSTLY
def test_the_cards_lines_rely_on_the_engine_there_and_are_right(released, store):
    checkpoint, _ = released
    assert_card_crosses_as_generate_does(checkpoint, store / f"phi{RELEASED}/onnx", GENAI, RELEASED)


def test_a_folder_that_decodes_on_a_stale_cache_fails(released, store, tmp_path):
    checkpoint, _ = released
    stale = shutil.copytree(store / f"phi{RELEASED}/onnx", tmp_path / "stale")
    (stale / "manifest.json").unlink()
    config = stale / "genai_config.json"
    config.write_text(config.read_text().replace('"phi3"', '"decoder"'))
    text = f'[models.phi]\nsource = "{checkpoint.folder.as_posix()}"\ntargets = []\nclients = ["{GENAI}"]\n'
    gate.write_matrix(tmp_path, text + '[models.phi.artifacts.stale]\npath = "stale"\n')
    outcome = gate.run(tmp_path, f"--store={store}", "-k", "test_client_loads")
    assert outcome.code == 1, outcome.output
    assert "stale cache past the RoPE switch at 4096" in outcome.check("phi/stale", "test_client_loads")["message"]


@COSTLY
def test_where_a_client_keeps_its_cache_it_fails_and_the_cards_lines_are_right(tmp_path, store):
    checks = "test_client_answers or test_client_second_turn or test_across_windows"
    checkpoint, outcome = run_gate(tmp_path, store, ROPE_SWITCH, ["genai", "openvino"], list(RESULTS), checks)
    for target, client in (("genai", "optimum"), ("openvino", "openvino-genai")):
        assert outcome.check(f"phi{ROPE_SWITCH}/{target}", "test_across_windows")["status"] == "passed"
        message = outcome.check(f"phi{ROPE_SWITCH}/{target}", "test_client_answers")["message"]
        assert f"{client}: the fault is in the engine. On a reply across the RoPE switch" in message
    assert f"{GENAI}: the fault" not in outcome.output
    for target, client in (("genai", GENAI), ("genai", "optimum"), ("openvino", "openvino-genai")):
        artifact = tmp_path / outcome.cells[f"phi{ROPE_SWITCH}/{target}"]["artifact"]["path"]
        assert_card_crosses_as_generate_does(checkpoint, artifact, client, ROPE_SWITCH)
