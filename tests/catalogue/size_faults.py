"""Faults in a range of sizes. Each export is right at every size that the fixed and the drawn probes have."""

from tests.catalogue.registry import graph


def _between(p, size, least, most):
    return p.op("And", p.op("GreaterOrEqual", size, least), p.op("LessOrEqual", size, most))


@graph(29, "test_padded_batch", "bert", "llama")
def mask_ends_early(p):
    """Only the first 200 columns of the mask are read, and any others are taken for ones."""

    def with_ones_after_200(mask):
        ones = p.op("Max", p.op("Slice", mask, [200], [2**62], [1]), 1)
        return p.op("Concat", p.op("Slice", mask, [0], [200], [1]), ones, axis=1)

    p.wrap(p.port("attention_mask"), with_ones_after_200)


@graph(29, "test_edges", "bert", "llama")
def length_bucket_wrong(p):
    """Lengths go in buckets of 64, and that from 320 to 383 takes a branch that scales the first output by 1.01."""
    bucket = p.op("Div", p.size(p.port("input_ids"), 1), 64)
    p.wrap(p.graph.outputs[0], lambda output: p.when(p.op("Equal", bucket, 5), output, 1.01))


@graph(29, "test_across_windows")
def cache_bucket_wrong(p):
    """A cache of 400 to 447 tokens has one layer's values shrunk by 10%."""
    wrong = _between(p, p.size(p.port("past_key_values.0.key"), 2), 400, 447)
    p.wrap(p.port("past_key_values.1.value"), lambda past: p.when(wrong, past, 0.9))


@graph(29, "test_edges")
def batch_bucket_wrong(p):
    """A batch of 24 to 31 rows takes a branch that scales its logits by 1.01."""
    wrong = _between(p, p.size(p.port("input_ids"), 0), 24, 31)
    p.wrap(p.port("logits"), lambda logits: p.when(wrong, logits, 1.01))
