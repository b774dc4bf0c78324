"""Every graph in our folders is run with no client, or named as not checked. The catalogue damages a merged decoder."""

import pytest

from exportgate.models.graph.extra_graphs import find_extra_graphs
from exportgate.pipelines.pipeline import encoder_decoder
from tests import gate

MATRIX = """
[models.t5]
miniature = "t5"
[models.whisper]
miniature = "whisper"
targets = ["cross-scaled"]
[models.llama]
miniature = "llama"
task = "text-generation"
targets = ["onnx", "tokens-swapped", "stray-graph"]
"""


@pytest.fixture(scope="module")
def outcome(tmp_path_factory, store):
    folder = gate.write_matrix(tmp_path_factory.mktemp("extra"), MATRIX)
    gate.use_backends(folder, "tests.damaged_layouts")
    return gate.run(folder, f"--store={store}", "-k", "test_extra_graphs")


def test_a_sound_merged_decoder_is_run_and_passes(outcome):
    check = outcome.check("t5/onnx", "test_extra_graphs")
    assert (check["status"], check["compared"] > 100) == ("passed", True), outcome.output
    assert not any("not checked" in note for note in outcome.cells["t5/onnx"]["notes"])


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("whisper/cross-scaled", "openvino_genai/openvino_decoder_model.xml, the values of logits differ"),
        ("llama/tokens-swapped", "openvino_tokenizer.xml makes"),
    ],
)
def test_a_damaged_graph_fails_by_name(outcome, cell, words):
    assert outcome.failed(cell) == {"test_extra_graphs"}, outcome.output
    assert words in outcome.check(cell, "test_extra_graphs")["message"]


def test_a_cell_that_can_have_no_other_graph_lacks_the_check(outcome):
    assert "llama/onnx" not in outcome.cells


def test_a_graph_that_cannot_be_run_is_named(outcome):
    check = outcome.check("llama/stray-graph", "test_extra_graphs")
    assert "more/draft.xml (it fits no known layout)" in check["message"]
    assert check["status"] != "passed"


def test_each_further_layout_is_found_once(tmp_path):
    names = ("encoder_model", "decoder_model_merged", "decoder_model", "decoder_with_past_model", "draft")
    files = {name: tmp_path / f"{name}.onnx" for name in names}
    for file in files.values():
        file.touch()
    pipeline = encoder_decoder(("input_ids",))
    extra = find_extra_graphs(tmp_path, pipeline.find_files(tmp_path, ".onnx"), pipeline)
    assert [[file.stem for file in layout.values()] for layout in extra.layouts] == [
        ["encoder_model", "decoder_model", "decoder_with_past_model"]
    ]
    assert extra.unknown == (files["draft"],)
