"""Runs a random model, to measure how much it amplifies rounding, and to make what it generates vary."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from exportgate.pipelines import calling
from exportgate.tasks.base import Task

# From a model and some token ids to the model's last output.
Forward = Callable[[Any, torch.Tensor], torch.Tensor]

# The range of the tokenizer's ids that random tokens come from. It has no special ones.
_PLAIN_IDS = (20, 300)
# The lengths of an encoder's random text, and of the ids on which noise is measured.
_ENCODER_TOKENS = 32
_NOISE_TOKENS = 128
# A model like CLIP gets its token ids as texts of this length.
_TEXT_TOKENS = 8
_REPLY_TOKENS = 16
_REPLY_ATTEMPTS = 5


def causal_forward(model: Any, ids: torch.Tensor) -> Any:
    """Return the logits of a causal model."""
    return model(input_ids=ids, use_cache=False).logits


def encoder_forward(task: Task, media_shape: tuple[int, ...] | None) -> Forward:
    """Return a `Forward` that gives the encoder one random input: an image or a recording of that shape, or text.

    The token ids go to the decoder, or to the second encoder of a model like CLIP.
    """
    pipeline = task.pipeline
    main_input, *other_inputs = task.modality.inputs
    encoder_input = torch.rand(1, *media_shape) if media_shape else torch.randint(*_PLAIN_IDS, (1, _ENCODER_TOKENS))

    def forward(model: Any, ids: torch.Tensor) -> torch.Tensor:
        feeds = {main_input: encoder_input}
        if "input_ids" in other_inputs:
            feeds["input_ids"] = ids.view(-1, _TEXT_TOKENS)
        encoded = calling.encode(pipeline, model, feeds)
        if not pipeline.decoder:
            return encoded
        decoder_feeds = {"input_ids": ids, "encoder_hidden_states": encoded}
        return calling.decode(model, decoder_feeds, None, use_cache=False).logits

    return forward


@torch.no_grad()
def rounding_noise(model: Any, forward: Forward) -> float:
    """Return how far the outputs move, relative to their size, when each weight moves to a neighbouring float."""
    ids = torch.randint(*_PLAIN_IDS, (1, _NOISE_TOKENS))
    nudged = copy.deepcopy(model)
    for parameter in nudged.parameters():
        if parameter.is_floating_point():
            parameter.copy_(torch.nextafter(parameter, torch.randn_like(parameter)))
    before = forward(model, ids)
    after = forward(nudged, ids)
    return float((after - before).abs().max() / before.square().mean().sqrt())


@torch.no_grad()
def vary_reply(model: Any, forward: Forward, prompt: list[int]) -> list[int]:
    """Halve the decoder's embedding until its greedy reply varies, and return the last reply that was tried.

    A large tied embedding makes a random model repeat its input for ever.
    """
    for _ in range(_REPLY_ATTEMPTS):
        reply = _greedy_reply(model, forward, prompt)
        if len(set(reply)) >= _REPLY_TOKENS // 2:
            break
        decoder = model.get_decoder() if model.config.is_encoder_decoder else model
        decoder.get_input_embeddings().weight.mul_(0.5)
    return reply


def _greedy_reply(model: Any, forward: Forward, prompt: list[int]) -> list[int]:
    reply: list[int] = []
    for _ in range(_REPLY_TOKENS):
        logits = forward(model, torch.tensor([prompt + reply]))
        reply.append(int(logits[0, -1].argmax()))
    return reply
