"""Faults at a graph's edges: an input that is misread, an output that is not what its name says, and randomness."""

from tests.catalogue.registry import graph


@graph(2, "test_prompt", "distilbert")
def mask_inverted(p):
    """The mask is read with 1 for padding."""
    p.wrap(p.port("attention_mask"), lambda mask: p.op("Sub", 1, mask))


@graph(14, "test_prompt", "bert")
def inputs_crossed(p):
    """The mask and the segments have each other's names."""
    mask, segments = p.port("attention_mask"), p.port("token_type_ids")
    mask.name, segments.name = segments.name, mask.name


@graph(16, "test_no_randomness", "distilbert")
def dropout_live(p):
    """A Dropout is left in training mode, which ONNX Runtime's optimiser hides by deleting it."""
    p.wrap(p.nodes("Softmax")[0].outputs[0], lambda weights: p.op("Dropout", weights, 0.1, p.constant(True)))


@graph(24, "test_prompt", "distilbert")
def sigmoid_baked(p):
    """The output named logits has been through a sigmoid."""
    p.wrap(p.port("logits"), lambda logits: p.op("Sigmoid", logits))


@graph(24, "test_other_outputs", "bert")
def first_token_pooled(p):
    """Beside right token embeddings, sentence_embedding is the first token's in place of the mean."""
    states = p.port("last_hidden_state")
    p.add_output("sentence_embedding", p.op("Gather", states, 0, axis=1), ("batch", states.shape[-1]))


@graph(24, "test_other_outputs", "bert")
def padding_pooled(p):
    """Beside right token embeddings, sentence_embedding is a mean that takes in the padding."""
    states = p.port("last_hidden_state")
    p.add_output("sentence_embedding", p.op("ReduceMean", states, [1], keepdims=0), ("batch", states.shape[-1]))
