"""The files that only some loader reads, on folders alone: each is held against the source by itself."""

import json
import shutil

import pytest
import transformers

from exportgate.audit.settings.behaviour import compare
from exportgate.audit.settings.genai_config import compare_genai_config
from exportgate.audit.settings.model_config import compare_model_config
from exportgate.audit.settings.processor import processor_behaviour
from exportgate.audit.settings.second_copies import compare_second_copies
from exportgate.audit.settings.tokenization import tokenizer_behaviour
from exportgate.miniatures.tokenizer import make_tokenizer
from exportgate.pipelines.facts import DecoderFacts, Facts, Parameters, Samples
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks import TASKS
from tests.test_settings import edit

DECODER = DecoderFacts(384, (), stop_ids=(2, 7), layers=2, cache={"0.key": (2, 0, 16), "1.key": (2, 0, 16)})
FACTS = Facts(Samples((), (), (), ()), Parameters(1, 0, 1, ()), decoder=DECODER, special_ids=(0, 1, 2, 7))
MODEL = {"eos_token_id": [2, 7], "pad_token_id": 0, "context_length": 2048, "vocab_size": 384}


@pytest.fixture
def source(tmp_path):
    transformers.LlamaConfig(vocab_size=384, eos_token_id=2).save_pretrained(tmp_path / "source")
    make_tokenizer().save_pretrained(tmp_path / "source")
    edit(tmp_path / "source", {"generation_config.json": {"eos_token_id": [2, 7]}})
    return Checkpoint(tmp_path / "source", "")


def copy_of(source, files):
    folder = shutil.copytree(source.folder, source.folder.with_name("copy"))
    edit(folder, files)
    return folder


def assert_names(findings, words):
    problems = " ".join(findings.problems)
    assert findings.compared
    assert (words in problems) if words else not problems


@pytest.mark.parametrize(
    ("model", "search", "words"),
    [
        ({}, {}, None),
        ({}, {"do_sample": False, "top_k": 1}, None),
        ({"eos_token_id": 2}, {}, "model.eos_token_id"),
        ({"pad_token_id": 100}, {}, "model.pad_token_id"),
        ({"context_length": 20}, {}, "model.context_length is 20"),
        ({"decoder": {"head_size": 8}}, {}, "model.decoder.head_size"),
        ({}, {"max_length": 20}, "search.max_length is 20"),
        ({}, {"do_sample": True}, "search.do_sample"),
        ({}, {"repetition_penalty": 1.3}, "search.repetition_penalty"),
    ],
)
def test_genai_config(source, model, search, words):
    folder = copy_of(source, {"genai_config.json": {"model": MODEL | model, "search": search}})
    assert_names(compare_genai_config(folder, source.folder, FACTS, 2048), words)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"dtype": "float16", "attention_dropout": 0.5, "an_exporters_note": 1, "eos_token_id": [2, 7]}, None),
        ({"eos_token_id": 9}, "eos_token_id"),
        ({"rms_norm_eps": 0.1}, "rms_norm_eps"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}, "rope_theta"),
    ],
)
def test_config_json(source, changes, words):
    assert_names(compare_model_config(copy_of(source, {"config.json": changes}), source), words)


@pytest.mark.parametrize("is_stale", [False, True])
def test_second_copies_of_the_tokenizer(source, is_stale):
    tokenizer = make_tokenizer()
    vocabulary = tokenizer.get_vocab()
    if is_stale:
        vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    end = tokenizer.bos_token if is_stale else tokenizer.eos_token
    folder = copy_of(source, {"vocab.json": json.dumps(vocabulary), "special_tokens_map.json": {"eos_token": end}})
    findings = compare_second_copies(folder, source, generates=True)
    assert_names(findings["vocab.json"], "the vocabulary" if is_stale else None)
    assert_names(findings["special_tokens_map.json"], "eos_token" if is_stale else None)


@pytest.mark.parametrize("reads_offsets", [False, True])
def test_offsets_count_where_answers_are_spans(tmp_path, reads_offsets):
    vocabulary = {
        token: index for index, token in enumerate(["<s>", "<pad>", "</s>", "<unk>", "<mask>", "Ġ", *"eta", "Ġt"])
    }
    for name, trims in (("source", True), ("copy", False)):
        transformers.RobertaTokenizer(vocabulary, [("Ġ", "t")], trim_offsets=trims).save_pretrained(tmp_path / name)
    source, pipeline = Checkpoint(tmp_path / "source", ""), TASKS["token-classification"].pipeline
    found, wanted = (
        tokenizer_behaviour(tmp_path / name, source, pipeline, False, reads_offsets) for name in ("copy", "source")
    )
    assert_names(compare(found, wanted), "offsets" if reads_offsets else None)


def test_a_setting_that_acts_only_on_a_batch():
    extractors = (
        transformers.Wav2Vec2FeatureExtractor(padding_value=value, do_normalize=False) for value in (1.0, 0.0)
    )
    assert_names(compare(*(processor_behaviour(each, "input_values") for each in extractors)), "padding_value")
