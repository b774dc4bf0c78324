"""A fault for each task that has a head or a modality of its own."""

import numpy as np

from tests.catalogue.registry import graph

RANKER, TAGGER = "bert+text-ranking", "bert+token-classification"
GAPS, SPANS = "distilbert+fill-mask", "distilbert+question-answering"
VECTORS, TOWERS = "dinov2+image-feature-extraction", "clip+zero-shot-image-classification"


@graph(14, "test_prompt", RANKER)
def passage_read_as_query(p):
    """A reranker reads the passage's tokens as part of the query."""
    p.wrap(p.port("token_type_ids"), lambda types: p.op("Mul", types, 0))


@graph(14, "test_prompt", TAGGER)
def tags_swapped(p):
    """The columns for an entity's beginning and its inside have changed places."""
    p.wrap(p.port("logits"), lambda logits: p.op("Gather", logits, [0, 2, 1, 3, 4], axis=2))


@graph(20, "test_prompt", GAPS)
def one_token_favoured(p):
    """In a masked language model's head, the bias of one token is 0.02 too large."""
    bias = np.zeros(p.port("logits").shape[-1], np.float32)
    bias[201] = 0.02
    p.wrap(p.port("logits"), lambda logits: p.op("Add", logits, p.constant(bias)))


@graph(14, "test_prompt", SPANS)
def span_ends_swapped(p):
    """start_logits and end_logits have each other's names."""
    start, end = p.port("start_logits"), p.port("end_logits")
    start.name, end.name = end.name, start.name


@graph(24, "test_prompt", SPANS)
def end_scaled(p):
    """Beside right start_logits, end_logits is 1% too large."""
    p.wrap(p.port("end_logits"), lambda logits: p.op("Mul", logits, 1.01))


@graph(24, "test_prompt", VECTORS)
def patches_pooled(p):
    """Beside right patches, pooler_output is their mean in place of the first."""
    p.wrap(p.port("pooler_output"), lambda _: p.op("ReduceMean", p.port("last_hidden_state"), [1], keepdims=0))


@graph(2, "test_padded_batch", "wav2vec2")
def silence_attended(p):
    """The mask over a recording is read as all ones."""
    p.wrap(p.port("attention_mask"), lambda mask: p.op("Max", mask, 1))


@graph(1, "test_long_prompt", "wav2vec2")
def long_recording_louder(p):
    """A recording of over 100,000 samples takes a branch that scales its logits by 1.01."""
    long = p.op("Greater", p.size(p.port("input_values"), 1), 100_000)
    p.wrap(p.port("logits"), lambda logits: p.when(long, logits, 1.01))


@graph(24, "test_prompt", TOWERS)
def text_vectors_scaled(p):
    """Beside right logits, text_embeds is 1% too long."""
    vectors = p.port("text_embeds")
    p.graph.outputs.remove(vectors)
    vectors.name = "sound"
    p.add_output("text_embeds", p.op("Mul", vectors, 1.01), vectors.shape)


@graph(20, "test_whole_vocabulary", TOWERS)
def label_token_misread(p):
    """The text tower reads one rare token as its neighbour."""
    p.wrap(p.port("input_ids"), lambda ids: p.op("Where", p.op("Equal", ids, 370), 371, ids))


@graph(24, "test_prompt", "detr")
def boxes_transposed(p):
    """Beside right logits, each box has x and y in each other's place."""
    p.wrap(p.port("pred_boxes"), lambda boxes: p.op("Gather", boxes, [1, 0, 3, 2], axis=2))


@graph(2, "test_padded_batch", "detr")
def pixel_mask_ignored(p):
    """The padding around a smaller image is read as a part of it."""
    p.wrap(p.port("pixel_mask"), lambda mask: p.op("Max", mask, 1))


@graph(30, "test_degenerate_input", "wav2vec2")
def silence_gives_nan(p):
    """The recording is divided by its peak and multiplied by it again."""

    def renormalised(sound):
        peak = p.op("ReduceMax", p.op("Abs", sound))
        return p.op("Mul", p.op("Div", sound, peak), peak)

    p.wrap(p.port("input_values"), renormalised)
