"""Faults planted in vision-language models. On text alone, each of these exports is right."""

from tests.catalogue import surgery
from tests.catalogue.registry import files, graph, rewrite

GRID, GEMMA = "qwen2_5_vl", "gemma3+image-text-to-text"
TOWER, DECODER = "vision_encoder.onnx", "decoder_model.onnx"


@graph(7, "test_prompt", GRID, GEMMA, file=TOWER)
def tower_attention_scale(p):
    """In the vision tower, one layer's attention scores are 5% too large."""
    surgery.sharpen_attention(p)


@graph(27, "test_edges", GRID, file=TOWER)
def image_size_baked(p):
    """The tower takes every image to be as wide as the one that it was traced with."""
    p.wrap(p.port("image_grid_thw"), lambda grid: p.op("Add", p.op("Mul", grid, [1, 1, 0]), [0, 0, 20]))


@graph(27, "test_prompt", GRID, GEMMA, file=TOWER)
def features_reversed(p):
    """An image's features come last first, and so land on the wrong tokens."""
    p.wrap(p.port("image_features"), lambda rows: p.op("Slice", rows, [-1], [-(2**62)], [0], [-1]))


@graph(27, "test_prompt", GRID, file=DECODER)
def grid_axes_swapped(p):
    """The decoder takes a token's row in its image for its column."""
    p.wrap(p.port("position_ids"), lambda positions: p.op("Gather", positions, [0, 2, 1]))


@graph(27, "test_prompt", GEMMA, file=DECODER)
def image_read_causally(p):
    """An image's tokens do not see those after them, as Gemma's should."""
    p.wrap(p.port("token_type_ids"), lambda types: p.op("Mul", types, 0))


@files(23, "test_tokenizer", GRID)
def images_shrunk(source, folder):
    """The saved processor allows an image half as many pixels."""
    rewrite(
        source, folder, "processor_config.json", lambda all: all["image_processor"]["size"].update(longest_edge=3200)
    )
