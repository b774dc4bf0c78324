"""The files beside a graph, on folders alone: each real difference is named, and no other raises an alarm."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from exportgate.audit.settings import end_tokens
from exportgate.audit.settings.behaviour import compare
from exportgate.audit.settings.exempt import EXEMPT
from exportgate.audit.settings.generation_settings import generation_behaviour
from exportgate.audit.settings.labels import label_behaviour
from exportgate.audit.settings.sentence_settings import sentence_behaviour
from exportgate.audit.settings.tokenization import self_disagreement, tokenizer_behaviour
from exportgate.core.errors import GateError
from exportgate.miniatures.tokenizer import make_tokenizer
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.pretrained import copy_companions
from exportgate.tasks import TASKS

GENERATION = "generation_config.json"
CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
CAUSAL = "text-generation"
CLASSIFIER = "text-classification"


def edit(folder, files):
    """Change a folder's files, by name: a dict is merged into the file, a text replaces it, and None removes it."""
    for name, values in files.items():
        file = folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        if values is None:
            file.unlink()
        elif isinstance(values, str):
            file.write_text(values)
        else:
            existing = json.loads(file.read_bytes()) if file.exists() else {}
            file.write_text(json.dumps(existing | values))


@pytest.fixture(scope="module")
def source_behaviours():
    """What was read from each source, which many cases share."""
    return {}


@pytest.fixture
def compare_copy(tmp_path, source_behaviours, request):
    """A function that writes a source and a changed copy, and compares what `read(folder, source)` makes of each.

    The source is what `saved`, a tokenizer or a processor, writes, with the edits in `original`.
    """
    source = tmp_path / "source"
    copy = tmp_path / "copy"

    def run(read, original, changes, saved=None):
        if saved is not None:
            saved.save_pretrained(source)
        edit(source, original)
        shutil.copytree(source, copy)
        edit(copy, changes)
        key = (request.function, request.node.funcargs.get("task"), repr(original))
        if key not in source_behaviours:
            source_behaviours[key] = read(source, source)
        return compare(read(copy, source), source_behaviours[key])

    return run


def assert_says(findings, phrase):
    """Assert that something was compared, and that a problem has this phrase. With no phrase, that there is none."""
    assert findings.compared
    if phrase:
        assert phrase in "\n".join(findings.problems), findings.problems
    else:
        assert not findings.problems, findings.problems


# Generation

SETTINGS = {"bos_token_id": 2, "eos_token_id": [1, 3], "pad_token_id": 0}
KNOWN = [name for name in vars(transformers.GenerationConfig()) if name not in EXEMPT and not name.startswith("_")]
WHISPER = {"lang_to_id": {f"<|l{id}|>": id for id in range(99)}, "task_to_id": {"transcribe": 5, "translate": 6}}


@pytest.mark.parametrize("file", [GENERATION, CONFIG])
@pytest.mark.parametrize("name", sorted({*KNOWN} - {"cache_implementation"}))
def test_every_setting_of_transformers_is_compared(compare_copy, file, name):
    findings = compare_copy(generation_behaviour, {file: SETTINGS}, {file: {name: 7}})
    assert [problem for problem in findings.problems if re.match(rf"{name} is \[?7\]?, and the source's is", problem)]


@pytest.mark.parametrize(
    ("original", "changes", "phrase"),
    [
        ({}, {"stop_strings": "\n\n"}, r"stop_strings is ['\n\n'], and the source's is None"),
        ({"length_penalty": 2.0}, {"length_penalty": None}, "length_penalty is 1.0, and the source's is 2.0"),
        ({}, {"pad_token_id": None}, "pad_token_id is None, and the source's is 0"),
        ({"pad_token_id": None}, {"pad_token_id": 99}, "pad_token_id is 99, and the source's is None"),
        ({}, {"cache_implementation": "quantized"}, "cache_implementation is ['quantized'"),
        ({}, {"a_server_reads_this": 3}, "a_server_reads_this is 3, and the source's is None"),
        (WHISPER, {"lang_to_id": WHISPER["lang_to_id"] | {"<|l60|>": 61}}, "['<|l60|>'] is 61, and the source's is 60"),
        (WHISPER, {"task_to_id": {"transcribe": 6, "translate": 5}}, "task_to_id is {'transcribe': 6"),
        (WHISPER, {"task_to_id": None}, "task_to_id is None"),
        ({}, {"transformers_version": "4.1", "_from_model_config": True, "use_cache": False}, None),
        ({}, {"cache_implementation": "static", "output_scores": True, "num_assistant_tokens": 3}, None),
        ({"eos_token_id": 1, "forced_eos_token_id": [1]}, {"eos_token_id": [1], "forced_eos_token_id": 1}, None),
        ({"suppress_tokens": [10, 9], "stop_strings": "a"}, {"suppress_tokens": [9, 10], "stop_strings": ["a"]}, None),
        ({"temperature": 1, "num_beams": 1}, {"temperature": 1.0, "num_beams": None, "top_k": 50}, None),
        ({}, {"suppress_tokens": [], "min_p": 0.0, "max_length": 20, "pad_token_id": [0], "language": None}, None),
        ({"max_new_tokens": 9}, {"max_length": 99}, None),
        ({"pad_token_id": 1}, {"pad_token_id": None, "decoder_start_token_id": 2}, None),
        ({"pad_token_id": None}, {"pad_token_id": 3}, None),
    ],
)
def test_generation_settings(compare_copy, original, changes, phrase):
    assert_says(compare_copy(generation_behaviour, {GENERATION: SETTINGS | original}, {GENERATION: changes}), phrase)


def test_a_special_token_may_become_the_pad_where_the_source_has_none(compare_copy):
    original, changes = {GENERATION: {"eos_token_id": 1}}, {GENERATION: {"pad_token_id": 0}}
    assert_says(compare_copy(generation_behaviour, original, changes, make_tokenizer()), None)


def test_settings_may_move_out_of_a_legacy_config(compare_copy):
    legacy = {"hidden_size": 8, "num_beams": 4, "pad_token_id": None, "decoder": SETTINGS}
    assert_says(compare_copy(generation_behaviour, {CONFIG: legacy}, {GENERATION: SETTINGS | {"num_beams": 4}}), None)


def test_an_export_keeps_the_settings_that_transformers_drops_from_a_legacy_config(tmp_path):
    source, export = tmp_path / "source", tmp_path / "export"
    edit(source, {CONFIG: {"model_type": "gpt2", "num_beams": 4, **SETTINGS}})
    transformers.AutoConfig.from_pretrained(source).save_pretrained(export)
    copy_companions(Checkpoint(source, ""), export)
    assert_says(compare(generation_behaviour(export, source), generation_behaviour(source, source)), None)


@pytest.mark.parametrize(("ends", "phrase"), [([3, 1], None), (1, "eos_token_id is [1], and the source's is [1, 3]")])
def test_only_the_end_tokens_of_a_genai_config_count(compare_copy, ends, phrase):
    changes = {GENERATION: None, "genai_config.json": {"model": {"eos_token_id": ends}, "search": {"top_k": 1}}}
    findings = compare_copy(generation_behaviour, {GENERATION: SETTINGS | WHISPER}, changes)
    assert_says(findings, phrase)
    assert findings.compared == 1


def test_end_tokens_need_no_heavy_library(tmp_path):
    assert end_tokens(tmp_path) is None
    edit(tmp_path, {GENERATION: {"eos_token_id": [3, 1]}})
    code = "import sys, pathlib, exportgate.audit.settings as settings\n"
    code += "print(settings.end_tokens(pathlib.Path()), 'transformers' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "(1, 3) False\n"
    edit(tmp_path, {GENERATION: {"eos_token_id": "<eos>"}})
    with pytest.raises(GateError, match="Make it a token id"):
        end_tokens(tmp_path)


def test_the_manual_lists_what_is_exempt():
    manual = (Path(__file__).parents[1] / "docs" / "settings.md").read_text()
    assert set(re.findall(r"`(\w+)`", manual.partition("### By name")[2].partition("\n#")[0])) == EXEMPT


# Tokenizers


def tokenizer_reader(task):
    def read(folder, source):
        return tokenizer_behaviour(folder, Checkpoint(source, ""), TASKS[task].pipeline, task == CLASSIFIER)

    return read


def truncation(length, direction="Right"):
    return {
        TOKENIZER: {
            "truncation": {"direction": direction, "max_length": length, "strategy": "LongestFirst", "stride": 0}
        }
    }


def normaliser(kind, **options):
    return {TOKENIZER: {"normalizer": {"type": kind, **options}}}


FIXED = {"strategy": {"Fixed": 64}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "<pad>"}
CLEANING = {"clean_text": True, "handle_chinese_chars": False, "strip_accents": False, "lowercase": False}
POSITIONS = {CONFIG: {"max_position_embeddings": 256}}
LIMITED = POSITIONS | {TOKENIZER_CONFIG: {"model_max_length": 256}}


@pytest.mark.exports
@pytest.mark.parametrize(
    ("original", "changes", "phrase"),
    [
        *(
            ({}, normaliser(kind), f"normalizer is {{'type': '{kind}'}}")
            for kind in ("Lowercase", "NFC", "NFKC", "Nmt")
        ),
        ({}, normaliser("StripAccents"), "StripAccents"),
        ({}, normaliser("Strip", strip_left=False, strip_right=True), "Strip"),
        ({}, normaliser("BertNormalizer", **CLEANING), "BertNormalizer"),
        ({}, normaliser("Replace", pattern={"String": "\u2030"}, content="%"), "characters from U+2000"),
        ({}, normaliser("Replace", pattern={"String": "colour"}, content="color"), "what replaces 'colour'"),
        (
            normaliser("NFKC"),
            {TOKENIZER: {"normalizer": None}},
            "normalizer is None, and the source's is {'type': 'NFKC'}",
        ),
        (LIMITED, truncation(128), "a text keeps is 128, and the source's is 256"),
        (truncation(128), truncation(64), "a text keeps is 64, and the source's is 128"),
        (truncation(128), truncation(128, "Left"), "the direction of the cut is 'left'"),
        ({}, {TOKENIZER: {"padding": FIXED}}, "padding in tokenizer.json is {'length': 64"),
        (LIMITED, {TOKENIZER_CONFIG: {"model_max_length": 128}}, "model_max_length is 128, and the source's is 256"),
        (LIMITED, {TOKENIZER_CONFIG: {"model_max_length": 1e30}}, "model_max_length is None, and the source's is 256"),
        ({}, {TOKENIZER_CONFIG: {"padding_side": "left"}}, "padding_side is 'left', and the source's is 'right'"),
        ({}, {TOKENIZER_CONFIG: {"truncation_side": "left"}}, "truncation_side is 'left'"),
        ({}, {TOKENIZER_CONFIG: {"pad_token": "<eos>"}}, "pad_token_id is 1, and the source's is 0"),
        ({}, {TOKENIZER_CONFIG: {"eos_token": "<end>"}}, "eos_token_id is 3, and the source's is 1"),
        ({}, {TOKENIZER_CONFIG: {"split_special_tokens": True}}, "split_special_tokens is True"),
        ({}, {TOKENIZER: {"post_processor": None}}, "post_processor is None"),
        ({}, normaliser("Sequence", normalizers=[]), None),
        (LIMITED, truncation(256), None),
        (truncation(128), {}, None),
        (POSITIONS, {TOKENIZER_CONFIG: {"model_max_length": 256}}, None),
        ({}, {TOKENIZER_CONFIG: {"model_max_length": 1e20, "name_or_path": "elsewhere"}}, None),
        ({}, {TOKENIZER: {"decoder": None}}, None),
        ({TOKENIZER_CONFIG: {"pad_token": None}}, {TOKENIZER_CONFIG: {"pad_token": "<eos>"}}, None),
        ({TOKENIZER_CONFIG: {"pad_token": None}}, {TOKENIZER_CONFIG: {"pad_token": "[PAD]"}}, None),
    ],
)
def test_an_encoders_tokenizer(compare_copy, original, changes, phrase):
    assert_says(compare_copy(tokenizer_reader(CLASSIFIER), original, changes, make_tokenizer(pairs=True)), phrase)


@pytest.mark.exports
def test_a_pairs_segments_count(compare_copy):
    tokenizer = make_tokenizer(pairs=True)
    frames = json.loads(tokenizer.backend_tokenizer.to_str().replace('"type_id":1', '"type_id":0'))["post_processor"]
    findings = compare_copy(tokenizer_reader(CLASSIFIER), {}, {TOKENIZER: {"post_processor": frames}}, tokenizer)
    assert_says(findings, "the encoding of a pair of texts")


@pytest.mark.exports
@pytest.mark.parametrize(
    ("task", "changes", "phrase"),
    [
        (CLASSIFIER, {TOKENIZER_CONFIG: {"do_lower_case": False}}, "do_lower_case is False, and the source's is True"),
        # transformers builds BERT's normaliser anew, whatever the file says.
        (CLASSIFIER, {TOKENIZER: {"normalizer": None}}, "In encoding with tokenizer.json"),
        (CLASSIFIER, {TOKENIZER_CONFIG: {"clean_up_tokenization_spaces": True}}, None),
        (CAUSAL, {TOKENIZER_CONFIG: {"clean_up_tokenization_spaces": True}}, "clean_up_tokenization_spaces is True"),
        (CAUSAL, {TOKENIZER: {"decoder": None}}, "decoder is None"),
    ],
)
def test_a_tokenizer_that_transformers_rebuilds(compare_copy, task, changes, phrase):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "ferry", "it", "'", "s", "##s", "."]
    tokenizer = transformers.BertTokenizer(vocab={word: id for id, word in enumerate(words)})
    assert_says(compare_copy(tokenizer_reader(task), {}, changes, tokenizer), phrase)


BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
DIGITS = {"type": "Digits", "individual_digits": True}
AS_WRITTEN = {TOKENIZER_CONFIG: {"tokenizer_class": "PreTrainedTokenizerFast"}}


def splitting(*steps):
    return {TOKENIZER: {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [*steps, BYTES]}}}


def gpt2_tokenizer():
    """Return a tokenizer whose pre-tokenizer transformers builds anew, whatever tokenizer.json says."""
    words = ["<|endoftext|>", "a", "1", "\u0120", "\u0120\u0120"]
    return transformers.GPT2Tokenizer(vocab={word: id for id, word in enumerate(words)}, merges=[("\u0120", "\u0120")])


@pytest.mark.exports
@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({}, None),
        (splitting(), None),
        (AS_WRITTEN, None),
        (splitting({"type": "Whitespace"}), "In encoding with tokenizer.json"),
        (AS_WRITTEN | splitting({"type": "Whitespace"}), "In encoding, "),
    ],
)
def test_where_a_source_disagrees_with_itself_either_way_is_right_and_no_third(compare_copy, changes, phrase):
    assert_says(compare_copy(tokenizer_reader(CAUSAL), splitting(DIGITS), changes, gpt2_tokenizer()), phrase)


@pytest.mark.exports
def test_a_source_that_disagrees_with_itself_gets_a_note(tmp_path):
    notes = []
    for name, steps in (("plain", []), ("digits", [DIGITS])):
        folder = tmp_path / name
        gpt2_tokenizer().save_pretrained(folder)
        edit(folder, splitting(*steps))
        notes.append(self_disagreement(tokenizer_reader(CAUSAL)(folder, folder)))
    assert notes[0] is None
    assert "tokenizer.json and transformers differ on the encoding of 'a  1'" in notes[1]


# Chat templates

BRANCHES = {
    "a system message": "{% if messages[0].role == 'system' %}S{% endif %}",
    "a question with tools": "{% if tools %}{{ tools | tojson }}{% endif %}",
    "a question with documents": "{% for each in documents or [] %}{{ each.text }}{% endfor %}",
    "a tool call": "{% for m in messages %}{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}{% endfor %}",
    "a tool's result": "{% if messages[-1].role == 'tool' %}R{% endif %}",
    "several turns": "{% if messages | length > 4 %}T{% endif %}",
    "a question, with no generation prompt": "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}",
    "a question with enable_thinking=False": "{% if enable_thinking is false %}<think></think>{% endif %}",
    "a question with enable_thinking=True": "{% if enable_thinking %}<think>{% endif %}",
    "thoughts": "{% for m in messages %}{{ m.reasoning_content }}{% endfor %}",
    "thoughts in tags": "{% if '</think>' in messages[-1].content %}X{% endif %}",
    "a question with effort='high'": "{% if effort == 'high' %}H{% endif %}",
}
TEMPLATE, NAMED = "chat_template.jinja", "additional_chat_templates/rag.jinja"
WHOLE = "{{ strftime_now('%d %b %Y %H:%M:%S.%f') }}" + "".join(BRANCHES.values())


@pytest.mark.exports
@pytest.mark.parametrize(
    ("original", "changes", "phrase"),
    [
        *(({}, {TEMPLATE: WHOLE.replace(branch, "")}, f"the text for {name} is") for name, branch in BRANCHES.items()),
        ({}, {TEMPLATE: WHOLE + "{% if terse %}!{% endif %}"}, "with terse=True"),
        ({}, {TEMPLATE: None}, "chat_template is None"),
        ({}, {TEMPLATE: "{% if"}, "is an error"),
        ({TEMPLATE: None}, {TEMPLATE: WHOLE}, "having a template"),
        ({TEMPLATE: "{% if tools %}{{ raise_exception('No tools') }}{% endif %}A"}, {TEMPLATE: "A"}, "(refused)"),
        ({TEMPLATE: "{{ messages[0].speaker.name }}"}, {TEMPLATE: "{{ messages[0].speaker.id }}"}, "speaker.id"),
        ({}, {TEMPLATE: WHOLE.replace("%d %b", "%b %d")}, "Mar 14 2025"),
        ({NAMED: "A"}, {NAMED: "B"}, "chat_template 'rag' is 'B', and the source's is 'A'"),
        ({NAMED: "A"}, {NAMED: None}, "there is no template 'rag'"),
        ({}, {TEMPLATE: "{# The same. #}" + WHOLE.replace("'system'", '"system"')}, None),
        ({}, {TEMPLATE: None, TOKENIZER_CONFIG: {"chat_template": WHOLE}}, None),
    ],
)
def test_chat_templates(compare_copy, original, changes, phrase):
    assert_says(compare_copy(tokenizer_reader(CAUSAL), {TEMPLATE: WHOLE} | original, changes, make_tokenizer()), phrase)


# Labels

LABELS = {"id2label": {"0": "no", "1": "yes", "2": "maybe"}, "label2id": {"no": 0, "yes": 1, "maybe": 2}}


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        (
            {"id2label": {"0": "maybe", "1": "yes", "2": "no"}},
            "id2label is ['maybe', 'yes', 'no'], and the source's is ['no', 'yes', 'maybe']",
        ),
        ({"id2label": None}, "id2label is ['LABEL_0', 'LABEL_1']"),
        ({"label2id": {"no": 2, "yes": 1, "maybe": 0}}, "label2id is {'no': 2"),
        ({"problem_type": "multi_label_classification"}, "problem_type is 'multi_label_classification'"),
        ({"sentence_transformers": {"activation_fn": "torch.nn.Sigmoid"}}, "activation_fn is 'Sigmoid'"),
        ({"id2label": {"2": "maybe", "0": "no", "1": "yes"}, "label2id": None}, None),
        ({"problem_type": "single_label_classification", "transformers_version": "4.1"}, None),
    ],
)
def test_labels(compare_copy, changes, phrase):
    assert_says(compare_copy(lambda folder, _: label_behaviour(folder), {CONFIG: LABELS}, {CONFIG: changes}), phrase)


def test_the_last_label_is_compared_where_ids_count_from_1(compare_copy):
    source, changed = ({CONFIG: {"id2label": {"1": "no", "2": last}}} for last in ("yes", "maybe"))
    assert_says(compare_copy(lambda folder, _: label_behaviour(folder), source, changed), "'maybe'")


def test_a_folder_with_no_config_has_no_labels_and_a_damaged_map_is_explained(tmp_path):
    assert label_behaviour(tmp_path) is None
    edit(tmp_path, {CONFIG: {"id2label": {"no": 0}}})
    with pytest.raises(GateError, match="not a map between ids and names"):
        label_behaviour(tmp_path)


# Processors

PROCESSOR = "preprocessor_config.json"


def processor_reader(task):
    return lambda folder, _: TASKS[task].modality.behaviour(Checkpoint(folder, ""))


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"resample": 2}, "resample is 2, and the source's is 3"),
        ({"size": {"shortest_edge": 36}}, "size is {'shortest_edge': 36}, and the source's is {'shortest_edge': 40}"),
        ({"do_center_crop": False}, "do_center_crop is False"),
        ({"crop_size": {"height": 30, "width": 32}}, "crop_size is {'height': 30"),
        ({"rescale_factor": 1 / 256}, "rescale_factor is 0.00390625"),
        ({"image_std": [0.5, 0.5, 0.501]}, "image_std is [0.5, 0.5, 0.501]"),
        ({"do_normalize": False}, "do_normalize is False"),
        ({"do_convert_rgb": False}, "do_convert_rgb is False"),
        ({"rescale_factor": 0.00392157, "image_std": 0.5, "size": 40, "processor_class": "Other"}, None),
    ],
)
def test_image_processors(compare_copy, changes, phrase):
    processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 40}, crop_size=32, image_std=[0.5] * 3)
    assert_says(compare_copy(processor_reader("image-classification"), {}, {PROCESSOR: changes}, processor), phrase)


@pytest.mark.parametrize(
    ("original", "changes", "phrase"),
    [
        ({}, {"sampling_rate": 22050}, "sampling_rate is 22050, and the source's is 16000"),
        ({}, {"padding_value": 0.1}, "padding_value is 0.1"),
        ({}, {"padding_side": "left"}, "padding_side is 'left'"),
        ({}, {"n_fft": 512}, "n_fft is 512"),
        ({}, {"return_attention_mask": True}, "return_attention_mask is True"),
        ({"dither": 0.01}, {"processor_class": "Other"}, None),
    ],
)
def test_feature_extractors(compare_copy, original, changes, phrase):
    read, extractor = (
        processor_reader("automatic-speech-recognition"),
        transformers.WhisperFeatureExtractor(chunk_length=2),
    )
    assert_says(compare_copy(read, {PROCESSOR: original}, {PROCESSOR: changes}, extractor), phrase)


# sentence-transformers

MODULE, MODEL = "sentence_bert_config.json", "config_sentence_transformers.json"
EMBEDDER = LIMITED | {"modules.json": "[]", MODULE: {"max_seq_length": 128}, MODEL: {"prompts": {"query": "query: "}}}


@pytest.mark.parametrize(
    ("original", "changes", "phrase"),
    [
        (EMBEDDER, {MODULE: {"max_seq_length": 64}}, "max_seq_length is 64, and the source's is 128"),
        (EMBEDDER, {MODULE: None}, "max_seq_length is 256, and the source's is 128"),
        (EMBEDDER, {MODEL: {"prompts": {}}}, "prompts is {}, and the source's is {'query': 'query: '}"),
        (EMBEDDER, {MODEL: {"default_prompt_name": "query"}}, "default_prompt_name is 'query'"),
        (LIMITED, {MODULE: {"max_seq_length": 64}}, "max_seq_length is 64"),
        (EMBEDDER, {MODEL: {"prompts": {"query": "query: ", "document": ""}, "similarity_fn_name": "cosine"}}, None),
        (EMBEDDER, {MODEL: None, "modules.json": None}, "prompts is {}"),
        (EMBEDDER, {"modules.json": None}, "having modules.json is False"),
    ],
)
def test_sentence_transformers_settings(compare_copy, original, changes, phrase):
    assert_says(compare_copy(sentence_behaviour, original, changes), phrase)
