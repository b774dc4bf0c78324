"""A foreign folder is bare, or has all that the source prepares its input with. What else it lacks is listed."""

import shutil
from types import SimpleNamespace as Fake

import pytest
import transformers

from exportgate.checks.companions import Companions
from exportgate.core.errors import NotApplicable
from exportgate.miniatures.tokenizer import make_tokenizer
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks import TASKS
from tests.test_settings import CONFIG, CORE, EMBEDDER, GENERATION, LABELS, MODEL, MODULE, OPTIONS, PROCESSOR, edit

ASPECTS = "tokenizer", "processor", "labels", "pooling", "sentence-transformers settings"
SPEECH, CLASSIFIER, EMBEDDING = "automatic-speech-recognition", "text-classification", "feature-extraction"
MODULES = '[{"type": "sentence_transformers.models.Transformer", "path": ""}, '
MODULES += '{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]'
SOURCES = {
    SPEECH: {GENERATION: {"eos_token_id": 1}},
    CLASSIFIER: {CONFIG: LABELS},
    EMBEDDING: EMBEDDER | {"modules.json": MODULES, "1_Pooling/config.json": {"pooling_mode": "cls"}},
}


def companions(tmp_path, task, lost):
    """Of a foreign copy of a source for the task, without the `lost` files."""
    make_tokenizer().save_pretrained(source := tmp_path / "source")
    edit(source, SOURCES[task])
    if task == SPEECH:
        transformers.WhisperFeatureExtractor(chunk_length=2).save_pretrained(source)
    folder = shutil.copytree(source, tmp_path / "export", ignore=shutil.ignore_patterns(*lost))
    facts = Fake(encoder=None, labels=task == CLASSIFIER)
    model = Fake(source=Fake(task=TASKS[task], checkpoint=Checkpoint(source, ""), facts=facts), behaviours={})
    launcher = Fake(run=lambda doing, work, *arguments: work(*arguments))
    return Companions(Fake(artifact=Fake(folder=folder, own=False, graph_files=[]), model=model, launcher=launcher))


@pytest.mark.parametrize(
    ("task", "lost", "lacking"),
    [
        (SPEECH, [], []),
        (SPEECH, [PROCESSOR], ["processor"]),
        (SPEECH, [CORE, OPTIONS], ["tokenizer"]),
        (CLASSIFIER, [CORE, OPTIONS], ["tokenizer"]),
    ],
)
def test_a_folder_with_half_of_its_preprocessing_fails(tmp_path, task, lost, lacking):
    problems = companions(tmp_path, task, lost).differences(*ASPECTS).problems
    assert [each.partition(". ")[0] for each in problems] == [
        f"The artifact's folder lacks the source's {aspect}" for aspect in lacking
    ]


@pytest.mark.parametrize(
    ("task", "lost", "lacking"),
    [
        (CLASSIFIER, [CONFIG], ["labels"]),
        (EMBEDDING, ["modules.json", "1_Pooling", MODULE, MODEL], ["pooling", "sentence-transformers settings"]),
    ],
)
def test_what_is_left_to_the_serving_code_is_listed_as_not_checked(tmp_path, task, lost, lacking):
    found = companions(tmp_path, task, lost).differences(*ASPECTS)
    assert (found.problems, found.not_checked) == (
        [],
        [f"its {each}, which its folder does not hold" for each in lacking],
    )


@pytest.mark.parametrize("aspects", [ASPECTS, ["generation settings"]])
def test_a_bare_graph_has_none_to_check(tmp_path, aspects):
    with pytest.raises(NotApplicable, match="it comes with no"):
        companions(tmp_path, SPEECH, ["*.json", "*.jinja"]).differences(*aspects)
