"""GGUF files through the real command: our targets, and files made elsewhere. The catalogue has the planted faults."""

import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from exportgate.llamacpp.header import read_gguf
from exportgate.miniatures.miniature import write_miniature
from exportgate.miniatures.sizes import HEAD_WIDTH
from tests import gate
from tests.catalogue.gguf_surgery import FILE, Patient
from tests.test_adapter_merging import lora, train

TARGETS = ["gguf", "gguf-f16", "gguf-q8_0", "gguf-q4_0", "gguf-q4_k_m", "gguf-auto"]
# The others differ from gguf-q4_0 only in their tensors' types.
THROUGH_EVERY_CHECK = TARGETS if gate.ALL else ["gguf-q4_0"]
A_FEW_CHECKS = "test_signature or test_prompt or test_weights_match or test_precision"
SIZE_MB = 0.11

MATRIX = f"""
[targets.q5]
base = "gguf"
type = "q5_0"

[targets.small]
base = "gguf-auto"
size_mb = {SIZE_MB}

[targets.unheard-of]
base = "gguf"
type = "Q4_Z"

[models.llama]
miniature = "llama"
targets = {json.dumps([*TARGETS, "q5", "small", "unheard-of"])}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return gate.write_matrix(tmp_path_factory.mktemp("gguf"), MATRIX)


@pytest.fixture(scope="module")
def made(folder, store):
    whole_cells = " or ".join(f"llama/{target}]" for target in THROUGH_EVERY_CHECK)
    return gate.run(folder, f"--store={store}", "-k", f"{whole_cells} or {A_FEW_CHECKS}")


@pytest.fixture(scope="module")
def files(made, folder):
    """The file of each target that could be made."""
    cells = [cell for cell in made.cells.values() if cell["status"] == "passed"]
    return {cell["target"]: (folder / cell["artifact"]["path"] / FILE).resolve() for cell in cells}


@pytest.mark.parametrize(
    ("target", "precision"),
    [("gguf", "fp32"), ("gguf-f16", "fp16"), ("gguf-q8_0", "int8"), ("gguf-q4_0", "int4"), ("gguf-q4_k_m", "int4")],
)
def test_each_target_passes(made, target, precision):
    cell = made.cells[f"llama/{target}"]
    assert (cell["status"], cell["precision"]) == ("passed", precision), made.output


@pytest.mark.parametrize("target", THROUGH_EVERY_CHECK)
@pytest.mark.parametrize(
    "check", ["test_padded_batch", "test_one_token_per_step", "test_reordered_rows", "test_far_positions"]
)
def test_a_file_goes_through_the_suites_of_any_decoder(made, target, check):
    assert made.check(f"llama/{target}", check)["status"] == "passed"


@pytest.mark.parametrize(("target", "type_name"), [("gguf-f16", "F16"), ("gguf-q4_0", "Q4_0"), ("q5", "Q5_0")])
def test_a_file_has_the_type_that_was_asked_for(files, target, type_name):
    assert read_gguf(files[target]).tensors["blk.0.ffn_up.weight"].type.name == type_name


def test_an_unknown_type_is_an_error_that_suggests_a_known_one(made):
    cell = made.cells["llama/unheard-of"]
    assert cell["status"] == "error"
    assert "has no type 'Q4_Z'. Did you mean" in cell["checks"][0]["message"]


def test_gguf_auto_fills_its_size_with_a_mix_of_types(files):
    assert 0.95 * SIZE_MB <= files["small"].stat().st_size / 1e6 <= SIZE_MB
    types = {tensor.type.name for tensor in read_gguf(files["small"]).tensors.values() if tensor.is_matrix}
    assert len(types) > 1


def test_the_card_says_how_to_serve_it(files):
    card = files["gguf-q4_0"].with_name("README.md").read_text()
    assert "llama-server --model model.gguf" in card
    assert files["gguf-q4_0"].with_name("Modelfile").read_text() in card


def write_foreign_files(folder, files):
    sound = files["gguf-q4_0"]
    content = sound.read_bytes()
    (folder / "variants").mkdir()
    shutil.copyfile(files["gguf-q8_0"], folder / "variants" / "tiny-Q8_0.gguf")
    Patient(sound).save(folder / "variants" / "tiny-Q4_0.gguf", tensors_per_part=8)
    Patient(sound).save(folder / "incomplete.gguf", tensors_per_part=8)
    (folder / "incomplete-00002-of-00003.gguf").unlink()

    (folder / "truncated.gguf").write_bytes(content[:-1000])
    (folder / "half-a-header.gguf").write_bytes(content[:1000])
    (folder / "pointer.gguf").write_text("version https://git-lfs.github.com/spec/v1\n")
    changes = {
        "projector": {"general.type": "mmproj"},
        "too-deep": {"llama.block_count": 3},
        # With this pre-tokenizer and these merges, an assertion in the engine ends the process.
        "crashing": {"tokenizer.ggml.pre": "whitespace"},
    }
    for name, metadata in changes.items():
        patient = Patient(sound)
        patient.metadata.update(metadata)
        patient.save(folder / f"{name}.gguf")


BAD_FILES = {
    "truncated": "truncated.gguf is cut short",
    "half-a-header": "half-a-header.gguf is damaged or cut short",
    "pointer": "Git LFS pointer",
    "projector": "projector.gguf is no model: its type is mmproj",
    "incomplete-00001-of-00003": "incomplete-00002-of-00003.gguf is missing",
    "too-deep": "blk.2.attn_norm.weight",
    "crashing": "GGML_ASSERT",
}


@pytest.fixture(scope="module")
def foreign(tmp_path_factory, files, store):
    folder = tmp_path_factory.mktemp("foreign")
    write_foreign_files(folder, files)
    entries = "".join(f'artifacts.{name}.path = "{name}.gguf"\n' for name in BAD_FILES)
    gate.write_matrix(folder, f'[models.m]\nminiature = "llama"\nartifacts.v.path = "variants/*.gguf"\n{entries}')
    return gate.run(folder, f"--store={store}", "-k", "test_prompt or test_tokenizer")


def test_a_pattern_gives_a_cell_for_each_variant_and_a_split_file_is_one(foreign):
    variants = {name: cell for name, cell in foreign.cells.items() if name.startswith("m/v-")}
    assert {name: (cell["status"], cell["precision"]) for name, cell in variants.items()} == {
        "m/v-tiny-Q4_0": ("passed", "int4"),
        "m/v-tiny-Q8_0": ("passed", "int8"),
    }, foreign.output


@pytest.mark.parametrize(("name", "words"), BAD_FILES.items())
def test_a_file_that_cannot_be_run_is_a_clear_error_of_its_cell(foreign, name, words):
    cell = foreign.cells[f"m/{name}"]
    assert cell["status"] in ("error", "failed")
    assert words in "".join(check.get("message", "") for check in cell["checks"])
    assert "Traceback" not in foreign.output


OTHER_MODELS = """
targets = ["gguf"]

[models.embedder]
miniature = "bert"
task = "feature-extraction"

[models.reranker]
source = "reranker"
task = "text-ranking"

[models.reranker-with-pooler]
miniature = "bert"
task = "text-ranking"

[models.gemma3]
source = "gemma3"
targets = ["gguf", "gguf-q4_0"]
# With random weights, many tokens are nearly tied for first, so its loss is held by KL alone.
budgets.gguf-q4_0.min_top1 = 0

[models.gemma3-with-other-scale]
miniature = "gemma3_text"

[models.adapted]
source = "adapted"
"""


def write_gemma3_as_released(folder):
    """Like the released ones, it has five sliding layers before a global one, and scales by the width of a head."""
    write_miniature("gemma3_text", None, folder, layers=6)
    edit_json(folder / "config.json", query_pre_attn_scalar=HEAD_WIDTH)


def write_reranker_as_released(folder):
    """Like the released XLM-RoBERTa rerankers, it has one token type, and its tokenizer gives that to a whole pair."""
    write_miniature("xlm-roberta", "text-ranking", folder)
    edit_json(folder / "config.json", type_vocab_size=1)
    tensors = load_file(folder / "model.safetensors")
    name = "roberta.embeddings.token_type_embeddings.weight"
    save_file(tensors | {name: tensors[name][:1]}, folder / "model.safetensors", {"format": "pt"})
    tokenizer = folder / "tokenizer.json"
    tokenizer.write_bytes(tokenizer.read_bytes().replace(b'"type_id": 1', b'"type_id": 0'))


def edit_json(file, **values):
    file.write_text(json.dumps(json.loads(file.read_bytes()) | values))


@pytest.fixture(scope="module")
def others(tmp_path_factory, store, llama_checkpoint):
    folder = gate.write_matrix(tmp_path_factory.mktemp("others"), OTHER_MODELS)
    write_gemma3_as_released(folder / "gemma3")
    write_reranker_as_released(folder / "reranker")
    train(llama_checkpoint, folder / "adapted", lora(), size=0.5)
    selection = () if gate.ALL else ("-k", f"{A_FEW_CHECKS} or (reranker/ and test_special_tokens)")
    return gate.run(folder, f"--store={store}", *selection)


@pytest.mark.parametrize("cell", ["embedder/gguf", "reranker/gguf", "gemma3/gguf", "gemma3/gguf-q4_0", "adapted/gguf"])
def test_other_kinds_of_model_pass(others, cell):
    assert others.cells[cell]["status"] == "passed", others.output
    assert others.check(cell, "test_prompt")["status"] == "passed"


@pytest.mark.parametrize(
    ("cell", "check", "words"),
    [
        ("reranker-with-pooler/gguf", "test_weights_match", "pooler.dense.weight"),
        ("reranker-with-pooler/gguf", "test_signature", "token_type_ids"),
        ("gemma3-with-other-scale/gguf", "test_prompt", "query_pre_attn_scalar is 24"),
    ],
)
def test_what_the_converter_drops_fails_by_name(others, cell, check, words):
    found = others.check(cell, check)
    assert found["status"] == "failed"
    assert words in found["message"]
