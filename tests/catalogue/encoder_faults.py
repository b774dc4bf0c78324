"""Faults planted in models that begin with an encoder."""

from tests.catalogue import surgery
from tests.catalogue.registry import files, graph, rewrite

ENCODER, CROSS, DECODER = "encoder_model.onnx", "cross_attention_model.onnx", "decoder_model.onnx"


def _all_ones(p, name):
    p.wrap(p.port(name), lambda mask: p.op("Max", mask, 1))


@graph(2, "test_padded_batch", "bert", "distilbert")
def encoder_mask_ignored(p):
    """An encoder's mask is read as all ones."""
    _all_ones(p, "attention_mask")


@graph(2, "test_padded_batch", "t5", file=ENCODER)
def source_mask_ignored(p):
    """The encoder before a decoder reads its mask as all ones."""
    _all_ones(p, "attention_mask")


@graph(2, "test_padded_decoding", "t5", file=DECODER)
def cross_mask_ignored(p):
    """The decoder attends to the source's padding."""
    _all_ones(p, "encoder_attention_mask")


@graph(4, "test_reordered_rows", "trocr", "whisper", file=DECODER)
def cross_cache_of_first_row(p):
    """In one layer, every row reads the first row's cross-attention values."""
    first = p.port("past_key_values.1.encoder.value")
    p.wrap(first, lambda rows: p.op("Add", p.op("Mul", rows, 0.0), p.op("Slice", rows, [0], [1], [0])))


@graph(7, "test_prompt", "trocr", file=ENCODER)
def encoder_attention_scale(p):
    """In the encoder, one layer's attention scores are 5% too large."""
    surgery.sharpen_attention(p)


@graph(14, "test_prompt", "bert")
def segments_dropped(p):
    """token_type_ids is read as all zeros."""
    p.wrap(p.port("token_type_ids"), lambda types: p.op("Mul", types, 0))


@graph(14, "test_prompt", "vit")
def channels_reversed(p):
    """The image is read as BGR."""
    p.wrap(p.port("pixel_values"), lambda pixels: p.op("Gather", pixels, [2, 1, 0], axis=1))


@files(18, "test_prompt", "trocr", "vit")
def normalisation_changed(source, folder):
    """The saved processor has ImageNet's mean and spread in place of 0.5."""
    imagenet = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    rewrite(source, folder, "preprocessor_config.json", lambda values: values.update(imagenet))
