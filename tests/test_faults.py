"""The quick part of the catalogue: each fault in a miniature, against the one check that must catch it."""

from dataclasses import replace

import pytest

from exportgate.plugin.suites import all_checks
from exportgate.tasks import TRANSFORMERS_TASKS
from tests import gate, test_endpoints, test_retrains, test_targets, test_upgrade
from tests.catalogue import server_faults, trial
from tests.catalogue.backends import CATALOGUE
from tests.catalogue.head_faults import GAPS, RANKER, SPANS, TAGGER, TOWERS, VECTORS
from tests.catalogue.vision_faults import GEMMA, GRID

# Each costs a trace of its own.
COSTLY = ("phi3", "mixtral", RANKER, TAGGER, GAPS, VECTORS, TOWERS, "detr", "wav2vec2", GEMMA, SPANS)
# One for each task, and for each kind of speech model, that the other faults in CI leave out. Other tests export the
# first four models too, so only the others cost a trace.
FOR_THEIR_TASKS = (
    "vit/channels-reversed",
    "whisper/cross-cache-of-first-row",
    "wav2vec2/silence-attended",
    f"{SPANS}/span-ends-swapped",
    f"{RANKER}/passage-read-as-query",
    f"{TAGGER}/tags-swapped",
    f"{GAPS}/one-token-favoured",
    f"{VECTORS}/patches-pooled",
    f"{TOWERS}/text-vectors-scaled",
    "detr/boxes-transposed",
)
DIAGNOSES = {
    "gemma2/window-lost": [
        "length 25",
        "from position 25 (counting from 1), and the config's window is 24",
        "layers.0.self_attn",
    ],
    "llama/mask-ignored": ["only with left padding", "stays with graph optimisation off"],
    "llama/batch-baked": ["only in a batch of 3 or more"],
    "llama/cache-outputs-swapped": ["only through the cache", "model.layers.1.self_attn"],
    "llama/stale-weights": ["even for a single token", "first at the output of model.layers.1.mlp.down_proj"],
    "llama/special-token-wrong": ["id 11, a special or added token", "model.embed_tokens"],
    "llama/length-capped": ["The runtime raised", "length 601"],
    "llama/beams-ignored": ["only after rows are reordered"],
    "gemma2/final-cap-lost": ["every module agrees, so after lm_head"],
    "trocr/encoder-attention-scale": ["in the encoder's graph", "layers.0.attention"],
    "trocr/normalisation-changed": ["only with the processor in the artifact's folder"],
    "t5/cross-mask-ignored": ["in the decoder's graphs", "in the mask over the source"],
    "bert/segments-dropped": ["token_type_ids"],
    "llama/optimiser-approximates": ["goes away with graph optimisation off"],
    "llama/embedding-rows-wrong": ["model.embed_tokens.weight: 3 of 384 rows (201, 202, 333) differ"],
    "bert/embedding-rows-wrong": ["embeddings.word_embeddings.weight: 3 of 384 rows (201, 202, 333) differ"],
    "mixtral/expert-stale": ["layers.1.block_sparse_moe.experts.2.w2.weight, expert 2: differs by"],
    "llama/far-positions-clamped": ["positions up to 2048", "from position 2002", "model.rotary_emb"],
    "distilbert/mask-inverted": ["cause:", "reads attention_mask inverted"],
    "bert/inputs-crossed": ["cause:", "attention_mask and token_type_ids carry each other's names"],
    "distilbert/dropout-live": ["draws random numbers in Dropout", "in training mode", "eval()"],
    "distilbert/sigmoid-baked": ["cause:", "after a sigmoid", 'transforms = { logits = "sigmoid" }'],
    "bert/first-token-pooled": ["sentence_embedding", "with cls pooling, where the checkpoint has mean"],
    "qwen3_5_text/convolution-forgets": ["only through the cache", "layers.0.linear_attn"],
    f"{SPANS}/span-ends-swapped": ["cause:", "start_logits and end_logits carry each other's names"],
    f"{VECTORS}/patches-pooled": ["values of pooler_output"],
    f"{TOWERS}/text-vectors-scaled": ["values of text_embeds", "text lengths [1]"],
    f"{GRID}/tower-attention-scale": ["in the vision encoder's graph", "visual.blocks.0.attn"],
    f"{GRID}/grid-axes-swapped": ["only with an image, whose features are right", "layers.0.self_attn"],
    "llama/engine-merges-cut": ["onnxruntime-genai: the fault is in the tokenizer"],
    "llama/engine-template-changed": ["the fault is in the chat template"],
    "llama/engine-graph-wrong": ["The fault is in the graph", "layers.0.self_attn"],
    "llama/engine-batch-unmasked": ["The fault is in the graph", "padding"],
    "llama/engine-end-token-lost": ["the fault is in the stop tokens"],
    "llama/engine-cache-rounded": ["openvino-genai: the fault is in the engine's precision"],
    "wav2vec2/silence-attended": ["only with padding"],
    "detr/boxes-transposed": ["values of pred_boxes", "size 32 x 32", "every module agrees"],
    "bert/padding-pooled": ["values of sentence_embedding", "only with padding"],
    "bert/mask-ends-early": ["only with padding", "padded on the right to 201"],
    "llama/mask-ends-early": ["only with left padding"],
    "bert/length-bucket-wrong": ["source lengths [320]"],
    "llama/length-bucket-wrong": ["length 320", "up to 383 tokens"],
    "llama/cache-bucket-wrong": ["only through the cache", "length 401"],
    "llama/batch-bucket-wrong": ["batch 24"],
    "llama/engine-stops-late": ["genai_config.json: model.eos_token_id"],
    "llama/epsilon-wrong-q4_0": ["llama.attention.layer_norm_rms_epsilon is 1e-05, and the source's is 1e-06"],
    "llama/rope-base-wrong-q4_0": ["llama.rope.freq_base is 10100.0, and the source's is 10000.0"],
    "llama/bos-not-added-q4_0": ["tokenizer.ggml.add_bos_token is False, and the source's is True"],
    "llama/template-changed-q4_0": ["tokenizer.chat_template is"],
    "llama/end-of-turn-lost-q4_0": ["does not end a reply at 3 ('<end>')"],
    "llama/last-layer-dropped-q4_0": ["The file lacks model.layers.1.self_attn.q_proj.weight and 6 more"],
    "llama/queries-not-permuted-q4_0": ["the rows of Q and K must be permuted"],
    "wav2vec2/silence-gives-nan": ["NaN or infinity", "for silence"],
}
# CI has the same diagnosis of another model, or another of the same kind.
ALIKE = (
    "bert/embedding-rows-wrong",
    "bert/mask-ends-early",
    "bert/length-bucket-wrong",
    "llama/batch-bucket-wrong",
    "llama/engine-template-changed",
    "llama/engine-graph-wrong",
    "llama/special-token-wrong",
    "gemma2/final-cap-lost",
    "llama/cache-bucket-wrong",
    "llama/length-bucket-wrong",
    "llama/engine-batch-unmasked",
    "bert/padding-pooled",
    f"{GRID}/tower-attention-scale",
)
DIAGNOSES = {cell: words for cell, words in DIAGNOSES.items() if gate.ALL or cell not in ALIKE}


def chosen(everything):
    """CI has time for those whose diagnosis is tested, for one of each other kind and check, and one for each task."""
    every = [(model, fault) for fault in CATALOGUE for model in fault.models if model not in trial.REAL]
    seen = set()
    for model, fault in sorted(every, key=lambda pair: f"{pair[0]}/{pair[1].name}" not in DIAGNOSES):
        wanted = f"{model}/{fault.name}" in DIAGNOSES or not {fault.kind, fault.check} <= seen
        if everything or (wanted and model not in COSTLY):
            seen |= {fault.kind, fault.check}
            yield model, fault
        elif f"{model}/{fault.name}" in FOR_THEIR_TASKS:
            yield model, fault


PLANTED = list(chosen(everything=gate.ALL))
DIAGNOSED = [cell for cell in DIAGNOSES if gate.ALL or not cell.startswith(COSTLY)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, store):
    folder = tmp_path_factory.mktemp("faults")
    trial.prepare(folder, store, PLANTED)
    return folder


@pytest.fixture(scope="module")
def outcome(folder, store):
    """Only the faults whose diagnosis is tested get one."""
    told = [(model, fault) for model, fault in PLANTED if f"{model}/{fault.name}" in DIAGNOSED]
    others = [pair for pair in PLANTED if pair not in told]
    first = gate.run(folder, f"--store={store}", "-k", trial.only_expected(told))
    second = gate.run(folder, f"--store={store}", "--no-diagnosis", "-k", trial.only_expected(others))
    return replace(second, cells=first.cells | second.cells)


@pytest.mark.parametrize(("model", "fault"), PLANTED, ids=[f"{model}-{fault.name}" for model, fault in PLANTED])
def test_the_fault_is_caught(outcome, model, fault):
    assert outcome.failed(f"{model}/{fault.name}") == {fault.check}
    assert outcome.cells[f"{model}/{fault.name}"]["task"] == trial.task_of(model)


@pytest.mark.parametrize("cell", DIAGNOSED)
def test_the_diagnosis_says_where(outcome, cell):
    message = outcome.cells[cell]["checks"][0]["message"]
    assert [phrase for phrase in DIAGNOSES[cell] if phrase not in message] == [], message
    assert len(message.splitlines()) <= 7


def test_a_build_that_fails_one_check_is_not_published_and_a_sound_one_is(outcome, folder, store):
    cells = ["llama/int8-keeps-five-bits", "llama/onnx-int8"]
    targets = [f"--target={cell.partition('/')[2]}" for cell in cells]
    later = gate.run(folder, f"--store={store}", *targets, "-k", " or ".join(f"test_valid[{cell}]" for cell in cells))
    assert (outcome.code, later.code, list(later.cells)) == (1, 0, cells), later.output
    assert [(store / cell / "model.onnx").exists() for cell in cells] == [False, True]
    assert "has yet to pass test_not_broken" in later.cells[cells[0]]["unlinked"]


def test_every_kind_has_a_fault():
    assert {fault.kind for _, fault in PLANTED} | {server_faults.KIND} == set(range(1, 33))


def test_every_task_has_a_fault_in_ci():
    in_ci = list(chosen(everything=False))
    assert {trial.task_of(model) for model, _ in in_ci} == set(TRANSFORMERS_TASKS), (
        "tests/test_modules.py has those of the task tensors"
    )
    assert set(FOR_THEIR_TASKS) <= {f"{model}/{fault.name}" for model, fault in in_ci}


def test_every_claim_has_an_artifact_that_fails_it():
    """Each of these tables is one that a test holds to its failures."""
    refuted = {fault.check for _, fault in PLANTED} | test_targets.OVER_BUDGET
    refuted |= {check for _, check, _ in test_upgrade.REGRESSIONS}.union(*test_upgrade.TOO_SLOW.values())
    refuted = refuted.union(*(failing for *_, failing in test_retrains.RETRAINS.values()))
    refuted |= {fault.check for fault in server_faults.SERVER_FAULTS} | test_endpoints.REFUTED
    assert refuted == set(all_checks())
