"""The request that is timed, made as a server would make it.

There is no processor, whose time is not the artifact's, and no end token, so that all requests do the same work. Each
function yields the kind of a step as soon as that step is done: "encode", "prompt" or "decode".
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from exportgate.core.arrays import Array
from exportgate.models.graph import encoding
from exportgate.models.graph.decoder_stage import DecoderStage
from exportgate.models.graph.encoder_stage import EncoderStage
from exportgate.models.graph.loaded_graphs import Feeds
from exportgate.models.graph.stepper import Context, Embedding
from exportgate.pipelines.facts import BATCH, LENGTH, TEXTS
from exportgate.pipelines.items import TextItem
from exportgate.pipelines.probe import Probe
from exportgate.timing.workload import Workload

# How many texts an image is matched against.
_TEXTS_FOR_AN_IMAGE = 4
# Ids that every vocabulary has. Their meaning makes no difference to the time.
_IDS = range(3, 14)
# Returns an encoder's inputs for a probe of text.
_PadTexts = Callable[[Probe], Feeds]


def serve_encoder(encoder: EncoderStage, workload: Workload, pad_texts: _PadTexts) -> Iterator[str]:
    """Make a request of a model that answers in one call."""
    encoder = replace(encoder, graphs=encoder.graphs.for_timing())
    encoder.encode(_encoder_feeds(encoder, workload, pad_texts))
    yield "encode"


def serve_encoder_decoder(
    encoder: EncoderStage, decoder: DecoderStage, workload: Workload, pad_texts: _PadTexts
) -> Iterator[str]:
    """Make a request of a model whose encoder reads the prompt, and whose decoder then generates."""
    feeds = _encoder_feeds(encoder, workload, pad_texts)
    context = decoder.context(encoder.encode(feeds), feeds)
    yield "encode"
    opening = encoder.facts.samples.builtin[0].opening
    # `said` is how many tokens the decoder is to have before it generates. 0 is its usual opening.
    tokens = _first_tokens(workload, workload.said or len(opening))
    yield from _generate(decoder, workload, tokens, context, embedding=None)


def serve_decoder(decoder: DecoderStage, workload: Workload) -> Iterator[str]:
    """Make a request of a language model. A vision-language model gets an image before each row's text."""
    tokens = _first_tokens(workload, workload.said or workload.prompt_tokens)
    embedding = None
    if decoder.vision:
        embedding, tokens = decoder.vision.with_timed_image(tokens)
        yield "encode"
    yield from _generate(decoder, workload, tokens, {}, embedding)


def _generate(
    decoder: DecoderStage, workload: Workload, tokens: Array, context: Context, embedding: Embedding | None
) -> Iterator[str]:
    """Generate greedily after `tokens`. A decoder with no cache is fed the whole sequence at every step."""
    decoder = decoder.for_timing()
    output = decoder.wiring.output
    has_cache = decoder.wiring.limits.cache
    stepper = None
    for step in range(workload.new_tokens):
        if stepper and has_cache:
            tokens = tokens[:, -1:]
        else:
            stepper = decoder.stepper(workload.batch, context)
            stepper.embedding = embedding
            stepper.last_only = True
        # No name holds the logits, so that they are freed within the step that made them.
        chosen = stepper.step(tokens, (output,))[output][:, -1:].argmax(-1)
        tokens = np.concatenate([tokens, chosen], axis=1)
        yield "decode" if step else "prompt"


def _encoder_feeds(encoder: EncoderStage, workload: Workload, pad_texts: _PadTexts) -> Feeds:
    facts = encoder.facts
    assert facts.encoder
    if facts.encoder.reads_tokens:
        text = TextItem("", _ids(workload.prompt_tokens))
        return pad_texts(Probe("", (text,) * workload.batch))
    sizes = {BATCH: workload.batch, LENGTH: workload.prompt_tokens, TEXTS: _TEXTS_FOR_AN_IMAGE}
    return encoding.plain_feeds(facts.encoder, sizes | dict(encoder.wiring.limits.fixed_axes))


def _first_tokens(workload: Workload, length: int) -> Array:
    """Return the tokens [batch, length] of a decoder's first step."""
    return np.tile(np.array(_ids(length), np.int64), (workload.batch, 1))


def _ids(length: int) -> tuple[int, ...]:
    return tuple(_IDS[index % len(_IDS)] for index in range(length))
