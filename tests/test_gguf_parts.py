"""The parts of making GGUF files that need no run: ggml's blocks, Ollama's template, and the set-up's refusals."""

import numpy as np
import pytest
import torch
import transformers

from exportgate.audit.settings.tokenizer_samples import is_made_for
from exportgate.core.errors import GateError
from exportgate.llamacpp import building
from exportgate.make.gguf.block_layouts import LAYOUTS
from exportgate.make.gguf.modelfile import modelfile, read_chat_format
from exportgate.make.gguf.rounding import round_into
from exportgate.make.quantising.gptq import schedule_of
from exportgate.miniatures.tokenizer import make_tokenizer
from exportgate.sources.split_files import parts_of, whole_name
from tests.catalogue.gguf_surgery import gguf_library

ROWS, COLUMNS = 16, 512


def weights():
    return np.random.default_rng(0).normal(size=(ROWS, COLUMNS)).astype(np.float32)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_codes_are_written_where_llama_cpp_reads_them(layout):
    blocks = layout.type.quantise(weights(), np.ones(COLUMNS))
    offsets, steps = layout.offsets_and_steps(blocks)
    codes = np.random.default_rng(1).integers(len(layout.levels), size=(ROWS, COLUMNS))

    gguf = gguf_library()
    read = gguf.dequantize(layout.with_codes(blocks, codes), gguf.GGMLQuantizationType[layout.name])
    np.testing.assert_allclose(read, offsets + steps * layout.levels[codes], atol=1e-5)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_our_rounding_beats_ggmls_on_inputs_that_are_correlated(layout):
    random = np.random.default_rng(2)
    inputs = random.normal(size=(2000, 64)) @ random.normal(size=(64, COLUMNS)) + random.normal(size=(2000, COLUMNS))
    hessian = (inputs.T @ inputs / len(inputs)).astype(np.float32)

    def error_of_products(blocks):
        errors = layout.type.dequantise(blocks) - weights()
        return np.einsum("ri,ij,rj->r", errors, hessian, errors)

    ours = round_into(layout, weights(), schedule_of(torch.from_numpy(hessian)))
    by_ggml = layout.type.quantise(weights(), hessian.diagonal())
    assert error_of_products(ours.blocks).sum() < 0.5 * error_of_products(by_ggml).sum()
    np.testing.assert_allclose(ours.row_errors, error_of_products(ours.blocks), rtol=0.01)


def test_any_part_of_a_split_file_names_them_all():
    assert parts_of("m-Q4_0-00002-of-00002.gguf") == ["m-Q4_0-00001-of-00002.gguf", "m-Q4_0-00002-of-00002.gguf"]
    assert whole_name("m-Q4_0-00002-of-00002.gguf") == "m-Q4_0.gguf"
    assert parts_of("m.gguf") == ["m.gguf"]


def with_template(template):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


DEFAULT_SYSTEM = "{% if messages[0].role != 'system' %}[system]Be brief.{% endif %}"
TURNS = "{% for message in messages %}[{{ message.role }}]{{ message.content }}{% endfor %}[assistant]"


def test_ollamas_template_keeps_the_default_system_message_and_leaves_the_bos_to_the_engine():
    chat_format = read_chat_format(with_template("{{ bos_token }}" + DEFAULT_SYSTEM + TURNS))
    assert chat_format.render(["user"]) == "[system]Be brief.[user]Sample message 0.[assistant]"
    assert '{{ "[system]Be brief.[user]" }}' in chat_format.go_template()


def test_the_modelfile_turns_off_ollamas_own_repetition_penalty():
    assert "PARAMETER repeat_penalty 1.0\n" in modelfile(with_template(TURNS), generates=True)


@pytest.mark.parametrize(
    "template",
    [
        "{% for message in messages %}{{ loop.index }}. {{ message.content }}{% endfor %}",
        "{{ strftime_now('%Y') }}" + TURNS,
        "{{ raise_exception('No system message') }}",
    ],
)
def test_there_is_no_modelfile_for_a_template_that_ollama_would_get_wrong(template):
    assert modelfile(with_template(template), generates=True) is None


@pytest.fixture
def checkout(tmp_path):
    for name in ("include/llama.h", "conversion", "gguf-py/gguf", "models/templates"):
        (tmp_path / name).mkdir(parents=True)
    return tmp_path


def test_setup_names_a_missing_compiler(checkout, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(GateError, match=r"needs a C\+\+ compiler \(no-such-compiler\).*apt install build-essential"):
        building.install(checkout)


def test_setup_refuses_a_folder_that_is_no_checkout(tmp_path):
    with pytest.raises(GateError, match=r"has no include/llama\.h"):
        building.install(tmp_path)


def test_a_vocabulary_is_made_for_a_script_only_if_it_has_words_in_it():
    hindi = "कल घर"
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "ferry", "क", "##ल", "घ", "##र"]
    for words, has_hindi in (([], False), (hindi.split(), True)):
        tokenizer = transformers.BertTokenizer(vocab={token: number for number, token in enumerate(tokens + words)})
        assert (is_made_for(tokenizer, "ferry"), is_made_for(tokenizer, hindi)) == (True, has_hindi)
