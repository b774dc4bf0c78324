"""Gives each sample of an encoder-decoder the tokens that its decoder starts from, and those that it is made to say."""

from dataclasses import replace

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from exportgate.core.errors import GateError
from exportgate.models.pytorch.decoder_study import decoder_ids
from exportgate.models.pytorch.encoder_study import Prepare
from exportgate.pipelines.facts import DecoderFacts, Samples, Tokens
from exportgate.pipelines.items import Item, transcript_of
from exportgate.samples import texts

# The most tokens in the reply to a built-in sample.
_LONGEST_REPLY = 48
# The tokens in the opening and the reply together, for any other sample.
_OTHER_ROW_LENGTH = 16


def with_replies(
    samples: Samples,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    decoder: DecoderFacts,
    prepare: Prepare,
) -> Samples:
    """Return the samples with an opening and a reply each.

    The decoder is made to say a built-in sample's own words, and after any other input, some natural text.
    """
    builtin_replies = {}
    for item, sentence in zip(samples.builtin, texts.SENTENCES, strict=False):
        words = transcript_of(item) or sentence
        builtin_replies[item] = decoder_ids(tokenizer, words, decoder.vocabulary)[:_LONGEST_REPLY]

    def answered(items: tuple[Item, ...]) -> tuple[Item, ...]:
        found = []
        for item in items:
            opening = _opening(model, prepare, item)
            natural_text = decoder.passage[: _OTHER_ROW_LENGTH - len(opening)]
            found.append(replace(item, opening=opening, reply=builtin_replies.get(item, natural_text)))
        return tuple(found)

    return replace(
        samples,
        builtin=answered(samples.builtin),
        own=answered(samples.own),
        natural=answered(samples.natural),
        calibration=answered(samples.calibration),
        multilingual=answered(samples.multilingual),
        pairs=answered(samples.pairs),
    )


def _opening(model: PreTrainedModel, prepare: Prepare, item: Item) -> Tokens:
    """Return the tokens that `generate()` puts before the reply to an item."""
    settings = model.generation_config
    opening = [_start_token(model)]
    # A multilingual Whisper is told the language and its task.
    if getattr(settings, "lang_to_id", None) and getattr(settings, "is_multilingual", True):
        opening.append(_language_token(model, prepare, item))
        opening.append(settings.task_to_id["transcribe"])
    for key in ("no_timestamps_token_id", "forced_bos_token_id"):
        forced = getattr(settings, key, None)
        if forced is not None:
            opening.append(forced)
    return tuple(opening)


def _start_token(model: PreTrainedModel) -> int:
    candidates: list[int | None] = [
        model.generation_config.decoder_start_token_id,
        getattr(model.config, "decoder_start_token_id", None),
        model.generation_config.bos_token_id,
    ]
    for token in candidates:
        if token is not None:
            return token
    raise GateError("The checkpoint does not say how its decoder starts. Set decoder_start_token_id in its config.")


def _language_token(model: PreTrainedModel, prepare: Prepare, item: Item) -> int:
    """Return Whisper's token for a recording's language. It guesses that for the user's own, and ours are English."""
    if item.own:
        return int(model.detect_language(*prepare((item,)).values())[0])
    return int(model.generation_config.lang_to_id["<|en|>"])
