"""Foreign exports with a cache of fixed size or a fixed input length, as NPUs need them."""

import onnx_ir as ir
import pytest

from tests import gate
from tests.catalogue import surgery

ROOM = 80


def resize(port, axis, size):
    port.shape = ir.Shape([size if index == axis else old for index, old in enumerate(port.shape)])


def caches(p):
    pasts = [port for port in p.graph.inputs if port.name.startswith("past")]
    return [(past, past.name.replace("past_key_values", "present")) for past in pasts]


def return_instead(p, name, change, columns):
    """Attention goes on reading the old value."""
    old = p.port(name)
    old.name = f"{name}/whole"
    p.graph.outputs.remove(old)
    p.add_output(name, change(old), [*old.shape[:2], columns, old.shape[3]])


def fixed_length(p, length=4):
    for name in ("input_ids", "position_ids", "logits"):
        resize(p.port(name), 1, length)


def window(p):
    """The new tokens come after the whole port, and it returns both."""
    fixed_length(p)
    resize(p.port("attention_mask"), 1, ROOM + 4)
    for past, present in caches(p):
        resize(past, 2, ROOM)
        resize(p.port(present), 2, ROOM + 4)


def new_columns(p):
    window(p)
    for _, present in caches(p):
        return_instead(p, present, lambda whole: p.op("Slice", whole, [ROOM], [ROOM + 4], [2]), 4)


def in_place(p, late=0):
    """Reads its buffer up to cache_position, and writes there."""
    columns = ir.Value(name="cache_position", type=ir.TensorType(ir.DataType.INT64), shape=ir.Shape(["columns"]))
    p.graph.inputs.append(columns)
    start = p.op("Slice", columns, [0], [1])
    stop = p.op("Add", start, p.size(p.port("input_ids"), 1))
    resize(p.port("attention_mask"), 1, ROOM)
    p.wrap(p.port("attention_mask"), lambda mask: p.op("Slice", mask, [0], stop, [1]))
    for past, present in caches(p):
        resize(past, 2, ROOM)
        p.wrap(past, lambda buffer: p.op("Slice", buffer, [0], start, [2]))
        parts = [p.op("Slice", past, [0], [late], [2]), p.op("Slice", past, p.op("Add", stop, late), [ROOM], [2])]
        return_instead(p, present, lambda new, parts=parts: p.op("Concat", parts[0], new, parts[1], axis=2), ROOM)


def in_place_by_fours(p):
    in_place(p)
    fixed_length(p)


SOUND = {
    "window": window,
    "new-columns": new_columns,
    "in-place": in_place,
    "in-place-by-fours": in_place_by_fours,
    "one-by-one": lambda p: fixed_length(p, 1),
    "by-fours": fixed_length,
}


@pytest.fixture(scope="module")
def outcome(tmp_path_factory, store, llama_onnx):
    folder, text = tmp_path_factory.mktemp("static"), '[models.m]\nminiature = "llama"\ntargets = []\n'
    for name, edit in {**SOUND, "written-late": lambda p: in_place(p, late=1)}.items():
        with surgery.operate(llama_onnx, folder / name) as patient:
            edit(patient)
        text += f'artifacts.{name}.path = "{name}"\n'
    chosen = "kvcache or test_padded_batch or test_edges or test_signature"
    return gate.run(gate.write_matrix(folder, text), f"--store={store}", "--no-diagnosis", "-k", chosen)


@pytest.mark.parametrize("name", SOUND)
def test_it_is_driven_through_its_cache(outcome, name):
    cell = f"m/{name}"
    assert outcome.cells[cell]["status"] == "passed", outcome.output
    for check in (
        "test_one_token_per_step",
        "test_padded_decoding",
        "test_reordered_rows",
        "test_cached_matches_uncached",
    ):
        assert outcome.check(cell, check)["status"] == "passed"


def test_a_write_at_the_wrong_column_fails(outcome):
    check = outcome.check("m/written-late", "test_one_token_per_step")
    assert (check["status"], "logits differ" in check["message"]) == ("failed", True), check["message"]
