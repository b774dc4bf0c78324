"""Vision-language models: the loop against transformers' own, the user's images, and whole verdicts."""

import json
import shutil

import pytest

from exportgate.core.errors import GateError
from exportgate.core.limits import Limits
from exportgate.inputs.files import digest_inputs
from exportgate.models.source import SourceModel
from exportgate.pipelines.image_tokens import with_whole_images
from exportgate.pipelines.pipeline import ExportTraits
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import PAD, TokenPlan
from exportgate.probes.groups import make_probes
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks import TASKS
from exportgate.tasks.modalities.chats import read_chats
from exportgate.tasks.modalities.image_files import draw_image, open_image
from tests import gate

TASK = TASKS["image-text-to-text"]
OTHERS = ("gemma3", "gemma4", "idefics3", "llava", "qwen3_5", "qwen3_vl")
TARGETS = {"qwen2_5_vl": ["openvino"]} | ({name: ["openvino", "onnx-int8"] for name in OTHERS} if gate.ALL else {})
ROWS = [{"images": ["b.jpg", "a.png", "b.jpg"], "text": "Which is odd?"}, {"text": "Hello"}, {"image": "a.png"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    draw_image(50).save(folder / "a.png")
    draw_image(51).save(folder / "b.jpg")
    (folder / "asked.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    return folder


@pytest.fixture(scope="module", params=["qwen2_5_vl", "gemma3", *(OTHERS[1:] if gate.ALL else ())])
def source(request, folder):
    from exportgate.miniatures.miniature import write_miniature
    from exportgate.models.pytorch.study import study

    checkpoint = Checkpoint(folder / request.param, request.param)
    write_miniature(request.param, TASK.name, checkpoint.folder)
    return SourceModel(TASK, checkpoint, study(TASK, checkpoint, folder / "asked.jsonl"), folder / "asked.jsonl")


@pytest.mark.exports
def test_the_reference_says_what_generate_does_for_three_images_in_a_prompt(source, folder):
    from exportgate.models.pytorch.loading import load_model
    from exportgate.tasks.modalities.chat_processor import prompt

    images = [open_image(folder / name) for name in ROWS[0]["images"]]
    given = prompt(TASK.modality.processor(source.checkpoint), images, ROWS[0]["text"], "pt")
    options = {"max_new_tokens": 6, "eos_token_id": 383, "output_logits": True, "return_dict_in_generate": True}
    theirs = load_model(TASK, source.checkpoint).generate(**given, do_sample=False, **options)
    opening, said = source.facts.samples.own[0].opening, theirs.sequences[0, -6:].tolist()
    ours = source.reference().answer(Probe("", plan=TokenPlan.of([*opening, *said[:5]], last_steps=[1] * 5, keep=999)))
    for step, logits in enumerate(theirs.logits):
        assert ours.logits[step - 6] == pytest.approx(logits[0].numpy(), abs=1e-4)


def test_a_image_that_is_cut_or_split_between_steps_becomes_text(source):
    vision, image = source.facts.vision, source.facts.vision.images[0]
    row = (30, *[image.token] * image.count, 31)
    whole = TokenPlan.of(row, last_steps=[1])
    assert with_whole_images(whole, vision) == whole
    for plan in (TokenPlan.of(row, last_steps=[2]), whole.columns(2, len(row))):
        assert min(with_whole_images(plan, vision).rows[0]) > PAD


def test_an_artifact_with_no_room_for_a_image_is_not_passed_on_its_text(source):
    with pytest.raises(GateError, match="at most 8 tokens, and a prompt with one image has"):
        make_probes(source.facts, Limits(max_length=8), ExportTraits(), 64, 0)


@pytest.mark.exports
def test_probes_whose_images_do_not_fit_are_counted_as_not_reached(source):
    def unreached(limits):
        return [
            each
            for each in make_probes(source.facts, limits, ExportTraits(), 64, 0).coverage.not_reached
            if "images" in each
        ]

    assert unreached(Limits()) == []
    assert len(unreached(Limits(max_length=len(source.facts.samples.alone[0].opening)))) == 1


def test_images_come_from_a_table_or_a_folder(folder, tmp_path):
    odd, plain, alone = read_chats(folder / "asked.jsonl")[0]
    assert odd == (("b.jpg", "a.png", "b.jpg"), "Which is odd?", "asked.jsonl, line 1")
    assert plain == ((), "Hello", "asked.jsonl, line 2")
    assert alone.images == ("a.png",)
    shutil.copy(folder / "a.png", tmp_path)
    (tmp_path / "a.txt").write_text("What is it?\r\n", encoding="utf-16")
    assert read_chats(tmp_path)[0] == [(("a.png",), "What is it?", "a.png")]
    (tmp_path / "a.txt").unlink()
    (tmp_path / "metadata.csv").write_text("file_name;question;answer\na.png;How many?;4\n")
    questions, notes = read_chats(tmp_path)
    assert questions == [(("a.png",), "How many?", "metadata.csv, line 2")]
    assert notes == ("not used from metadata.csv: answer",)
    (tmp_path / "metadata.csv").write_text("image,text\nc.png,Why?\n")
    with pytest.raises(GateError, match=r"line 2: there is no file 'c\.png'"):
        read_chats(tmp_path)


def test_a_changed_image_changes_the_inputs_that_name_it(folder, tmp_path):
    table = shutil.copy(folder / "asked.jsonl", tmp_path / "asked.jsonl")
    shutil.copy(folder / "a.png", tmp_path)
    before = digest_inputs(table)
    draw_image(52).save(tmp_path / "a.png")
    assert digest_inputs(table) != before


@pytest.fixture(scope="module")
def outcome(folder, store):
    entry = '[models.{0}]\nminiature = "{0}"\ntask = "image-text-to-text"\ninputs = "asked.jsonl"\ntargets = {1}\n'
    text = "".join(entry.format(name, json.dumps(targets)) for name, targets in TARGETS.items())
    return gate.run(gate.write_matrix(folder, text), f"--store={store}", "-k", "not other_sizes", timed=gate.ALL)


@pytest.mark.parametrize("cell", [f"{name}/{target}" for name, targets in TARGETS.items() for target in targets])
def test_the_miniature_passes(outcome, cell):
    assert outcome.cells[cell]["status"] == "passed", [check["message"] for check in outcome.cells[cell]["checks"]]
    assert outcome.check(cell, "test_own_inputs")["metrics"]["cases"] == len(ROWS)
    assert outcome.check(cell, "test_weights_match")["metrics"]["matched_share"] > 0.8
    files = {name.removeprefix("openvino_").partition(".")[0] for name in outcome.cells[cell]["artifact"]["files"]}
    assert {"vision_encoder", "embed_tokens", "decoder_model"} <= files


def test_a_column_that_is_too_long_for_a_path_is_no_error_in_a_digest(tmp_path):
    (table := tmp_path / "asked.jsonl").write_text(json.dumps({"text": "Hello", "image": "A" * 5000}))
    before = digest_inputs(table)
    table.write_text(json.dumps({"text": "Hello", "image": "B" * 5000}))
    assert digest_inputs(table) != before
