"""A foreign folder is bare, or has all that the source prepares its input with. What else it lacks is listed."""

import shutil
from dataclasses import replace

import pytest
import transformers

from exportgate.core.errors import NotApplicable
from exportgate.judge.files.companions import compare_folder
from exportgate.miniatures.tokenizer import make_tokenizer
from exportgate.models.source import SourceModel
from exportgate.run.folder_settings import digest_of_settings, read_aspects
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks import TASKS
from tests.judging import FACTS, Rounds
from tests.test_settings import (
    CONFIG,
    EMBEDDER,
    GENERATION,
    LABELS,
    MODEL,
    MODULE,
    PROCESSOR,
    TOKENIZER,
    TOKENIZER_CONFIG,
    edit,
)

ASPECTS = "tokenizer", "processor", "labels", "pooling", "sentence-transformers settings"
SPEECH, CLASSIFIER, EMBEDDING = "automatic-speech-recognition", "text-classification", "feature-extraction"
MODULES = '[{"type": "sentence_transformers.models.Transformer", "path": ""}, '
MODULES += '{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]'
SOURCES = {
    SPEECH: {GENERATION: {"eos_token_id": 1}},
    CLASSIFIER: {CONFIG: LABELS},
    EMBEDDING: EMBEDDER | {"modules.json": MODULES, "1_Pooling/config.json": {"pooling_mode": "cls"}},
}


def differences(tmp_path, task, lost, aspects=ASPECTS):
    """Of a foreign copy of a source for the task, without the `lost` files."""
    make_tokenizer().save_pretrained(source := tmp_path / "source")
    edit(source, SOURCES[task])
    if task == SPEECH:
        transformers.WhisperFeatureExtractor(chunk_length=2).save_pretrained(source)
    folder = shutil.copytree(source, tmp_path / "export", ignore=shutil.ignore_patterns(*lost))
    model = SourceModel(
        TASKS[task], Checkpoint(source, ""), replace(FACTS, labels=("a",) if task == CLASSIFIER else ())
    )
    expected = {name: found for name, found in read_aspects(model, aspects, source).items() if found is not None}
    rounds = Rounds(lambda request: read_aspects(model, request.aspects, request.folder))
    return rounds.settle(lambda answers: compare_folder(answers, expected, folder, False, aspects))


@pytest.mark.exports
@pytest.mark.parametrize(
    ("task", "lost", "lacking"),
    [
        (SPEECH, [], []),
        (SPEECH, [PROCESSOR], ["processor"]),
        (SPEECH, [TOKENIZER, TOKENIZER_CONFIG], ["tokenizer"]),
        (CLASSIFIER, [TOKENIZER, TOKENIZER_CONFIG], ["tokenizer"]),
    ],
)
def test_a_folder_with_half_of_its_preprocessing_fails(tmp_path, task, lost, lacking):
    problems = differences(tmp_path, task, lost).problems
    assert [each.partition(". ")[0] for each in problems] == [
        f"The artifact's folder lacks the source's {aspect}" for aspect in lacking
    ]


@pytest.mark.exports
@pytest.mark.parametrize(
    ("task", "lost", "lacking"),
    [
        (CLASSIFIER, [CONFIG], ["labels"]),
        (EMBEDDING, ["modules.json", "1_Pooling", MODULE, MODEL], ["pooling", "sentence-transformers settings"]),
    ],
)
def test_what_is_left_to_the_serving_code_is_listed_as_not_checked(tmp_path, task, lost, lacking):
    found = differences(tmp_path, task, lost)
    assert (found.problems, found.not_checked) == (
        [],
        [f"its {each}, which its folder does not hold" for each in lacking],
    )


@pytest.mark.parametrize("aspects", [ASPECTS, ["generation settings"]])
def test_a_bare_graph_has_none_to_check(tmp_path, aspects):
    with pytest.raises(NotApplicable, match="it comes with no"):
        differences(tmp_path, SPEECH, ["*.json", "*.jinja"], aspects)


@pytest.mark.parametrize(
    ("name", "counts"),
    [("2_Dense/model.safetensors", True), (CONFIG, True), ("model.safetensors", False), ("onnx/model.onnx", False)],
)
def test_two_folders_are_read_as_one_only_if_all_their_settings_are_the_same(tmp_path, name, counts):
    (file := tmp_path / name).parent.mkdir(exist_ok=True)
    digests = set()
    for contents in (b"one", b"another"):
        file.write_bytes(contents)
        digests.add(digest_of_settings(tmp_path, []))
    assert len(digests) == 1 + counts
