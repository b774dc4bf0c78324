"""Encoders as people export them: each output is checked for what it is, or named as not checked."""

import pytest
import torch
import transformers

from exportgate.miniatures.tokenizer import make_tokenizer
from tests import gate
from tests.catalogue import surgery

INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
# The vocabulary is too large for probes to try every id.
SIZES = {"vocab_size": 20_000, "hidden_size": 32, "intermediate_size": 48, "max_position_embeddings": 128}
MATRIX = """
[models.vectors]
source = "vectors"
[models.vectors.artifacts]
pooled.path = "pooled"
unnamed.path = "unnamed"
extra.path = "extra"
rows.path = "rows"

[models.ranker]
source = "ranker"
[models.ranker.artifacts]
flat.path = "flat"
scores.path = "scores"
declared = { path = "scores", transforms = { logits = "sigmoid" } }
untrue = { path = "flat", transforms = { logits = "sigmoid" } }
misnamed = { path = "scores", transforms = { relevance = "sigmoid" } }
"""


class Wrapped(torch.nn.Module):
    def __init__(self, model, finish):
        super().__init__()
        self.model, self.finish = model, finish

    def forward(self, ids, mask, segments):
        # The tracer would bake the example's length into a mask that transformers builds.
        bias = (mask[:, None, None] - 1) * 1e9
        return self.finish(self.model(ids, attention_mask=bias, token_type_ids=segments)[0], mask)


def checkpoint(folder, kind):
    torch.manual_seed(0)
    depth = {"num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(**SIZES, **depth, num_labels=1, initializer_range=0.2, attn_implementation="eager")
    model = kind(config).eval()
    model.save_pretrained(folder)
    make_tokenizer(pairs=True).save_pretrained(folder)
    return model


def export(folder, model, finish, *outputs):
    folder.mkdir()
    make_tokenizer(pairs=True).save_pretrained(folder)
    model.config.save_pretrained(folder)
    axes = {name: {0: "batch"} for name in outputs}
    axes |= {name: {0: "batch", 1: "length"} for name in (*INPUTS, "token_embeddings")}
    example = tuple(torch.ones(2, 5, dtype=torch.long) for _ in INPUTS)
    names = {"input_names": INPUTS, "output_names": list(outputs), "dynamic_axes": axes}
    torch.onnx.export(Wrapped(model, finish).eval(), example, folder / "model.onnx", dynamo=False, **names)


def mean(states, mask):
    return torch.einsum("blw,bl->bw", states, mask / mask.sum(1, keepdim=True))


def with_norms(states, mask):
    return states, mean(states, mask), states[:, 0].norm(dim=-1)


@pytest.fixture(scope="module")
def outcome(tmp_path_factory, store):
    folder = tmp_path_factory.mktemp("outputs")
    vectors = checkpoint(folder / "vectors", transformers.BertModel)
    export(folder / "pooled", vectors, mean, "sentence_embedding")
    export(folder / "unnamed", vectors, mean, "output_0")
    export(folder / "extra", vectors, with_norms, "token_embeddings", "sentence_embedding", "norms")
    with surgery.operate(folder / "extra", folder / "rows") as patient:
        table = patient.graph.initializers["model.embeddings.word_embeddings.weight"]
        patient.edit_weight(table, lambda rows: rows[[*range(12_340), 7, 8, 9, *range(12_343, len(rows))]])
    ranker = checkpoint(folder / "ranker", transformers.BertForSequenceClassification)
    export(folder / "flat", ranker, lambda logits, _: logits.squeeze(1), "logits")
    export(folder / "scores", ranker, lambda logits, _: logits.sigmoid(), "scores")
    gate.write_matrix(folder, MATRIX)
    selection = "pooled or flat or test_prompt or (declared and quality) or (extra and test_other_outputs)"
    selection += " or (vectors/rows and (test_weights_match or test_whole_vocabulary))"
    return gate.run(folder, f"--store={store}", "-k", selection)


@pytest.mark.parametrize(
    ("cell", "notes"),
    [
        ("vectors/pooled", []),
        ("vectors/unnamed", []),
        ("vectors/extra", ["output norms not checked"]),
        ("ranker/flat", []),
        ("ranker/declared", ["logits is after sigmoid"]),
    ],
)
def test_a_sound_export_passes_and_the_grid_says_what_was_assumed(outcome, cell, notes):
    found = outcome.cells[cell]
    assert (found["status"], found["notes"]) == ("passed", notes), [check["message"] for check in found["checks"]]
    assert outcome.check(cell, "test_prompt")["status"] == "passed"
    assert [note for note in notes if note not in outcome.output] == []


def test_a_pooled_vector_is_checked_beside_an_output_that_is_not(outcome):
    assert outcome.check("vectors/extra", "test_other_outputs")["status"] == "passed"


def test_an_undeclared_sigmoid_fails_with_the_line_that_declares_it(outcome):
    assert outcome.failed("ranker/scores") == {"test_prompt"}
    message = outcome.check("ranker/scores", "test_prompt")["message"]
    assert "logits is the reference's after a sigmoid" in message
    assert 'transforms = { logits = "sigmoid" }' in message


def test_a_declared_sigmoid_must_be_there(outcome):
    assert outcome.failed("ranker/untrue") == {"test_prompt"}


def test_a_transform_of_an_unknown_output_is_an_error_that_lists_the_known(outcome):
    check = outcome.check("ranker/misnamed", "test_prompt")
    assert check["status"] == "error"
    assert "`transforms` names relevance, and its checked outputs are logits" in check["message"]
    assert "Traceback" not in outcome.output


def test_wrong_rows_that_no_probe_reads_are_found_in_the_weights(outcome):
    assert outcome.check("vectors/rows", "test_whole_vocabulary")["status"] == "passed"
    assert outcome.failed("vectors/rows") == {"test_weights_match"}
    message = outcome.check("vectors/rows", "test_weights_match")["message"]
    assert "word_embeddings.weight: 3 of 20,000 rows (12340, 12341, 12342) differ" in message
