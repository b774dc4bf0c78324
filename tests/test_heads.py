"""Each head's answer against transformers' own, its scores by hand, and what its modality makes of a user's files."""

import json
import shutil
import sys
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn import functional

from exportgate.core.errors import GateError, MatrixError
from exportgate.core.limits import Limits
from exportgate.core.private import in_full
from exportgate.graphs.signature import Graph, Port
from exportgate.matrix.budget_keys import budgets_for
from exportgate.matrix.registry import builtin_target
from exportgate.matrix.schema import Cell
from exportgate.metrics.comparison import chance_error
from exportgate.metrics.fingerprint import drift
from exportgate.metrics.found import Found, dumped, loaded, overlap
from exportgate.miniatures.miniature import write_miniature
from exportgate.models.pytorch.loading import load_model
from exportgate.models.pytorch.study import study
from exportgate.models.source import SourceModel
from exportgate.pipelines.pipeline import ExportTraits
from exportgate.pipelines.probe import Probe
from exportgate.probes.further_inputs import further_inputs
from exportgate.probes.groups import make_probes
from exportgate.samples import recordings
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks import TASKS
from exportgate.tasks.base import Compared
from exportgate.tasks.inference import infer_task
from exportgate.tasks.modalities.audio import read_sound
from exportgate.tasks.modalities.image_files import draw_image
from tests.gate import ALL

SPEAKING, TOWERS = "automatic-speech-recognition", "zero-shot-image-classification"
TYPES = {
    "text-ranking": "bert",
    "token-classification": "bert",
    "fill-mask": "distilbert",
    "question-answering": "distilbert",
    "image-feature-extraction": "dinov2",
    SPEAKING: "wav2vec2",
    TOWERS: "clip",
    "object-detection": "detr",
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    @cache
    def saved(task, kind):
        write_miniature(kind, task, folder := tmp_path_factory.mktemp(kind))
        return Checkpoint(folder, "")

    @cache
    def make(task, own=None, kind=None):
        checkpoint = saved(task, kind or TYPES[task])
        return SourceModel(TASKS[task], checkpoint, study(TASKS[task], checkpoint, own), own)

    return make


def answers(model, items):
    driver = model.reference()
    return [driver.answer(Probe("", (item,))) for item in items]


def scores(model, items, ours, theirs):
    found = model.task.head.score(Compared(model.facts, model.checkpoint, items, ours, theirs))
    # Whatever has a budget has an interval, which is around the value itself.
    for metric in (metric for metric in model.task.head.metrics if metric in found.values):
        parts, wholes = np.sum(found.tallies[metric], axis=0)
        assert len(found.tallies[metric]) == len(items)
        assert not wholes or max(0, found.values[metric]) == pytest.approx(max(0, parts / wholes))
    return {metric.name: value for metric, value in found.values.items()}


def pipeline(model, **options):
    return transformers.pipeline(model.task.name, str(model.checkpoint.folder), device="cpu", **options)


@pytest.mark.exports
@pytest.mark.parametrize("task", sorted({*TYPES} - {SPEAKING}) if ALL else ["token-classification", TOWERS])
def test_further_inputs_are_new_and_are_scored_as_the_first_are(source, task):
    more, samples = further_inputs(model := source(task)), model.facts.samples
    assert len({*more}) == len(more) >= len(samples.builtin)
    assert not {item.label for item in more} & {item.label for item in (*samples.builtin, *samples.calibration)}
    first, later = (answers(model, items[:3]) for items in (samples.builtin, more))
    assert scores(model, more[:3], later, later).keys() == scores(model, samples.builtin[:3], first, first).keys()


@pytest.mark.exports
@pytest.mark.parametrize("task", TYPES)
def test_the_task_is_inferred_unless_the_checkpoint_already_had_one(source, task):
    kept = {"fill-mask": "feature-extraction"}
    assert infer_task(source(task).checkpoint) == kept.get(task, task)


def test_a_head_that_is_left_out_is_named_with_its_task_only_if_it_was_saved(source, tmp_path):
    def notes(folder):
        return study(TASKS["feature-extraction"], Checkpoint(folder, ""), None).notes

    whole = source("fill-mask")
    assert whole.facts.notes == ()
    assert notes(whole.checkpoint.folder) == ('its head is not exported (task = "fill-mask" includes it)',)
    bare = shutil.copytree(whole.checkpoint.folder, tmp_path / "bare")
    weights = load_file(bare / "model.safetensors")
    save_file({k: v.clone() for k, v in weights.items() if not k.startswith("vocab")}, bare / "model.safetensors")
    assert notes(bare) == ()


def test_entities_are_those_of_transformers_pipeline(source):
    model = source("token-classification")
    items, tag = model.facts.samples.builtin[:6], pipeline(model, aggregation_strategy="simple")
    for item, answer in zip(items, answers(model, items), strict=True):
        right = [(each["entity_group"], each["start"], each["end"]) for each in tag(item.label)]
        assert right
        assert [(each.label, each.box[0], each.box[2]) for each in loaded(answer.text)] == right


def test_top_tokens_are_those_of_transformers_pipeline(source, tmp_path):
    (own := tmp_path / "a.txt").write_text("The [MASK] is warm.\nA <mask> and a [mask].\nNo gap in here at all.\n")
    model = source("fill-mask", own)
    items = model.facts.samples.own
    assert [item.label for item in items] == [
        "The <mask> is warm.",
        "A <mask> and a <mask>.",
        "No gap in <mask> at all.",
    ]
    assert model.facts.notes == ("1 of your inputs have no mask, so their middle word is masked",)
    right = [each["score"] for gap in pipeline(model)(items[1].label) for each in gap]
    assert [each.score for each in loaded(answers(model, items)[1].text)] == pytest.approx(right, abs=1e-3)


@pytest.mark.exports
def test_a_span_lies_in_the_passage_and_ends_after_it_starts(source, tmp_path):
    (own := tmp_path / "a.csv").write_text("question,context\nQ?,0123456789\n")
    model = source("question-answering", own)
    (item,), head = model.facts.samples.own, model.task.head
    (answer,), first = answers(model, [item]), item.spans[1][0]
    starts, ends = np.zeros((2, len(item.ids), 1))
    starts[[1, first + 3], 0], ends[[first + 1, first + 5], 0] = (9, 5), (6, 5)
    (found,) = head.find(
        model.facts, model.checkpoint, item, replace(answer, sketch=starts, extras={"end_logits": ends})
    )
    assert (found.words, found.box) == ("345", (3, 0, 6, 1))


@pytest.mark.parametrize("task", ["text-ranking", "question-answering"])
def test_a_task_of_two_texts_refuses_one(source, tmp_path, task):
    (own := tmp_path / "a.txt").write_text("Only a query\n")
    with pytest.raises(GateError, match="has no second text") as raised:
        source(task, own)
    assert in_full(str(raised.value)).startswith("a.txt, line 1 ('Only a query') has no second text")


def test_passages_in_the_wrong_order_are_scored_and_shown(source):
    model = source("text-ranking")
    items = model.facts.samples.builtin[:3]
    (answer,) = answers(model, items[:1])
    ours, theirs = ([replace(answer, logits=np.array([[0, n]])) for n in side] for side in ([4, 8, -8], [8, 4, -8]))
    found = model.task.head.score(Compared(model.facts, model.checkpoint, items, ours, theirs))
    assert list(found.values.values()) == pytest.approx([1 - 4 / 32, 8 / 3 / 48**0.5])
    assert found.examples[0][1] == {"artifact": "passages 2 > 1 > 3", "reference": "passages 1 > 2 > 3"}


@pytest.mark.exports
@pytest.mark.parametrize(("kind", "masked"), [("wav2vec2", True), ("hubert", False)])
def test_a_transcript_is_that_of_transformers_pipeline(source, kind, masked):
    model = source(SPEAKING, kind=kind)
    item, encoder = model.facts.samples.builtin[0], model.facts.encoder
    sound = read_sound(recordings.FOLDER / item.file, 16_000)
    assert answers(model, [item])[0].text == pipeline(model)(sound)["text"] != ""
    assert ("attention_mask" in encoder.shapes, encoder.frames) == (masked, (400, 320) * masked)
    assert encoder.axes["logits"] == ("batch_size", "positions", 32)


def test_recordings_of_any_length_are_read_with_their_transcripts(source, tmp_path):
    for name, count in (("click", 10), ("talk", 31 * 8000)):
        soundfile.write(tmp_path / f"{name}.wav", np.sin(np.arange(count) / 9), 8000)
    (tmp_path / "talk.txt").write_text("a long hum")
    facts = source(SPEAKING, tmp_path).facts
    assert [(item.size, item.transcript) for item in facts.samples.own] == [((800,), None), ((480_000,), "a long hum")]
    assert facts.notes == ("1 of your recordings cut to 30 s",)


def test_the_best_of_the_users_labels_is_that_of_transformers(source, tmp_path):
    draw_image(3).save(tmp_path / "a.png")
    (tmp_path / "Labels.txt").write_bytes("\ufeffa cat\r\n\r\nthe sea\r\nan old red van\r\n".encode())
    model = source(TOWERS, tmp_path)
    (answer,) = answers(model, model.facts.samples.own)
    right = pipeline(model)(draw_image(3), candidate_labels=["a cat", "the sea", "an old red van"])
    assert answer.text == f"This is a photo of {right[0]['label']}."
    assert torch.tensor(answer.logits).softmax(1).max().item() == pytest.approx(right[0]["score"], abs=1e-4)
    turned = replace(answer, extras={**answer.extras, "text_embeds": -answer.extras["text_embeds"]})
    found = scores(model, model.facts.samples.own, [turned], [answer])
    assert found == pytest.approx({"image_cosine": 1, "text_cosine": -1, "cosine": -1})


def test_boxes_are_those_of_the_processor(source):
    model = source("object-detection")
    (answer,), folder = answers(model, model.facts.samples.builtin[:1]), model.checkpoint.folder
    processor, found = transformers.AutoImageProcessor.from_pretrained(folder), loaded(answer.text)
    output = load_model(model.task, model.checkpoint)(**processor(draw_image(0), return_tensors="pt"))
    (right,) = processor.post_process_object_detection(output, threshold=0)
    order = right["scores"].argsort(descending=True)[: len(found)]
    assert [each.label for each in found] == [model.facts.labels[id] for id in right["labels"][order]]
    assert np.allclose([each.box for each in found], right["boxes"][order].detach(), atol=1e-4)


CAT, DOG = Found("cat", (0, 0, 4, 4), 0.9), Found("dog", (5, 5, 9, 9), 0.51)


@pytest.mark.exports
@pytest.mark.parametrize(
    ("found", "agreement", "size", "moved"),
    [
        ([DOG, CAT], 1, 1, 0),
        ([replace(CAT, box=(0, 0, 4, 3)), DOG], 1, 0.875, 0.225 / 1.41),
        ([CAT, replace(DOG, score=0.49)], 1, 1, 0.02 / 1.41),
        ([CAT, replace(DOG, label="fox")], 1 / 2, 1, 0.51 / 1.41),
        ([CAT, CAT, DOG], 4 / 5, 1, 0.9 / 2.31),
        ([replace(CAT, box=(3, 0, 7, 4))], 0, 0, 1 - 0.9 / 7 / 1.41),
        ([], 0, 0, 1),
    ],
)
def test_boxes_are_matched_by_label_and_overlap_in_any_order(source, found, agreement, size, moved):
    model = source("object-detection")
    items, head = model.facts.samples.builtin[:1], model.task.head
    ours, theirs = (replace(answers(model, items)[0], text=dumped(each)) for each in (found, [CAT, DOG]))
    assert scores(model, items, [ours], [theirs]) == pytest.approx({"box_agreement": agreement, "box_overlap": size})
    old, new = (head.fingerprint(model.facts, model.checkpoint, "", each) for each in (theirs, ours))
    assert drift(old, new) == pytest.approx(moved)
    assert overlap((0, 0, 2, 2), (1, 1, 3, 3)) == 1 / 7


@pytest.mark.exports
@pytest.mark.parametrize(("task", "leaks"), [("object-detection", True), (SPEAKING, False)])
def test_free_sizes_are_searched_and_padding_is_held_against_a_row_only_where_the_original_allows(source, task, leaks):
    facts = source(task).facts
    probes = make_probes(facts, Limits(), ExportTraits(), 1024, 0)
    assert len({item.size for probe in probes.drawn for item in probe.items}) > 20
    assert all(probe.padded for probe in probes.padded)
    assert [probe.padded for probe in probes.batched] == [not leaks] * len(probes.batched)
    assert not any(probe.padded for probe in make_probes(facts, Limits("none"), ExportTraits(), 1024, 0).drawn)


def test_the_error_of_unrelated_outputs_takes_in_every_output(source):
    """Real towers' logits lie close together. Were only they counted, sound vectors would look like chance."""
    model = source(TOWERS)
    answer = model.reference().answer(Probe("", model.facts.samples.builtin[:4]))
    close = replace(answer, sketch=answer.sketch + 1000, logits=answer.logits + 1000)
    assert chance_error([close]) > 0.1 > 0.01 > chance_error([replace(close, extras={})])


def graph(folder, inputs, *outputs):
    ports = {name: Port("float32", shape) for name, shape in inputs.items()}
    return {"model": Graph(ports, dict.fromkeys(outputs, Port("float32", (None, None))), (folder / "model.onnx",))}


def test_an_export_that_lacks_a_needed_output_is_refused_and_one_that_lacks_a_free_size_is_limited(source, tmp_path):
    spans, boxes = source("question-answering"), source("object-detection")
    with pytest.raises(GateError, match=r'(?s)no output is known to be end_logits.*end_logits = "1"'):
        spans.wire(graph(tmp_path, {"input_ids": (None, None)}, "start_logits", "1"), {}, None)
    one_size = boxes.wire(graph(tmp_path, {"pixel_values": (1, 3, 96, 96)}, "logits", "pred_boxes"), {}, None)
    assert [size for _, size in one_size.limits.fixed_axes] == [96, 96]
    with pytest.raises(GateError, match="it is one tower"):
        source(TOWERS).wire(graph(tmp_path, {"pixel_values": (None, 3, 32, 32)}, "image_embeds"), {}, None)
    inputs = {"pixel_values": (None, 3, None, None), "pixel_mask": (None, 64, 64)}
    assert boxes.wire(graph(tmp_path, inputs, "logits", "pred_boxes"), {}, None).limits.padding == "none"


def test_a_ctc_model_has_the_budgets_and_targets_of_a_model_that_does_not_generate(source):
    def budgets(target="onnx", **own):
        model = SimpleNamespace(name="ctc", inputs=None, own_budgets={target: own}, budgets={target: own})
        return budgets_for(Cell(model, builtin_target(target), named=True), source(SPEAKING).task)

    assert budgets(latency_ms=9, max_wer=0.1) == {"latency_ms": 9, "max_wer": 0.1}
    with pytest.raises(MatrixError, match="decode_ms is not measured"):
        budgets(decode_ms=9)
    with pytest.raises(MatrixError, match="has no decoder"):
        budgets("onnx-nocache")


@pytest.mark.exports
def test_a_backbone_of_timms_runs_as_the_same_resnet_and_another_is_refused(source, tmp_path, monkeypatch):
    """ResNet-18 is written out here as timm has it, under its names."""
    detector, weights = source("object-detection"), {}
    torch.manual_seed(0)

    def layer(x, conv, norm, width, kernel, stride):
        weights[f"{conv}.weight"] = kernels = (
            torch.randn(width, x.shape[1], kernel, kernel) / x.shape[1] ** 0.5 / kernel
        )
        parts = {part: torch.rand(width) + 0.5 for part in ("running_mean", "running_var", "weight", "bias")}
        weights.update({f"{norm}.{part}": value for part, value in parts.items()})
        return functional.batch_norm(functional.conv2d(x, kernels, None, stride, kernel // 2), *parts.values())

    image = torch.randn(1, 3, 70, 90)
    x = functional.max_pool2d(layer(image, "conv1", "bn1", 64, 7, 2).relu(), 3, 2, 1)
    for stage, block in np.ndindex(4, 2):
        at, width, stride = f"layer{stage + 1}.{block}.", 64 << stage, 2 if stage and not block else 1
        y = layer(layer(x, at + "conv1", at + "bn1", width, 3, stride).relu(), at + "conv2", at + "bn2", width, 3, 1)
        x = (y + (layer(x, at + "downsample.0", at + "downsample.1", width, 1, 2) if stride == 2 else x)).relu()
    folder = shutil.copytree(detector.checkpoint.folder, tmp_path / "timm")
    rest = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items() if "backbone" not in k}
    rest["model.input_projection.weight"] = torch.zeros(64, 512, 1, 1)
    save_file(
        rest | {f"model.backbone.conv_encoder.model.{k}": v for k, v in weights.items()}, folder / "model.safetensors"
    )
    config = {k: v for k, v in json.loads((folder / "config.json").read_bytes()).items() if "backbone" not in k}
    (folder / "config.json").write_text(json.dumps(config | {"backbone": "resnet18"}))
    backbone = load_model(detector.task, Checkpoint(folder, "")).model.backbone
    assert torch.allclose(backbone(image, image[:, 0])[-1][0], x, atol=1e-4)
    (folder / "config.json").write_text(json.dumps(config | {"backbone": "resnet18", "dilation": True}))
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(GateError, match="needs timm, which cannot be imported"):
        load_model(detector.task, Checkpoint(folder, ""))
