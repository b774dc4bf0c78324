"""Reads what a folder's tokenizer does: through transformers, and as the tokenizers library serves tokenizer.json.

The two can differ, since transformers rebuilds many tokenizers from their class and so overrides parts of the file.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from exportgate.audit.settings.behaviour import NOT_COMPARED, AnyOf, Behaviour, Crash, SampleResults
from exportgate.audit.settings.chat import chat_behaviour
from exportgate.audit.settings.tokenizer_json import open_tokenizer_json, replaced_phrases, tokenizer_components
from exportgate.audit.settings.tokenizer_samples import TokenizerSamples, samples_to_decode, samples_to_encode
from exportgate.pipelines.pipeline import Pipeline
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.config_files import longest_input

# The settings that may be named as the cause of a different encoding, or of a different text.
_ENCODING_OPTIONS = ("do_lower_case", "add_prefix_space", "split_special_tokens", "trim_offsets")
_ENCODING_COMPONENTS = ("normalizer", "pre_tokenizer", "model", "post_processor", "added_tokens")
_DECODING_COMPONENTS = ("decoder", "added_tokens")
# A model_max_length from here up means no limit. transformers writes 1e30.
_UNLIMITED = 1e9

# The names of what tokenizer.json does by itself.
_FILE_TRUNCATION = "truncating"
_FILE_PADDING = "padding in tokenizer.json"
_FILE_ENCODING = "encoding with tokenizer.json"
_FILE_DECODING = "decoding with tokenizer.json"


@dataclass(frozen=True)
class _TokenizerUse:
    """What the model asks of its tokenizer, and the samples that stand for that."""

    # False for a model whose input is an image or a sound, and which only decodes.
    reads_text: bool
    reads_token_types: bool
    # Whether its answer is a span of the text, which is found by each token's character offsets.
    reads_offsets: bool
    # How many tokens the model has positions for, or infinity.
    longest_input: float
    to_encode: TokenizerSamples
    # Empty for a model that never decodes.
    to_decode: TokenizerSamples


def tokenizer_behaviour(
    folder: Path, source: Checkpoint, pipeline: Pipeline, segments: bool, offsets: bool = False
) -> Behaviour | None:
    """Return what the folder's tokenizer does with samples made from the source's vocabulary.

    `segments` says whether the model reads token_type_ids, and `offsets` whether its answers are spans of the text.
    The result is None if the task has no text, or if either side has no tokenizer.
    """
    from exportgate.sources.pretrained import load_tokenizer

    has_text_encoder = bool(pipeline.encoder and "input_ids" in pipeline.encoder.inputs)
    if not has_text_encoder and not pipeline.decoder:
        return None
    tokenizer = load_tokenizer(folder, source.trust_remote_code)
    source_tokenizer = load_tokenizer(source.folder, source.trust_remote_code)
    if tokenizer is None or source_tokenizer is None:
        return None

    to_encode = samples_to_encode(source_tokenizer, with_pair=has_text_encoder)
    use = _TokenizerUse(
        reads_text=has_text_encoder or not pipeline.encoder,
        reads_token_types=segments,
        reads_offsets=offsets and hasattr(source_tokenizer, "backend_tokenizer"),
        longest_input=longest_input(source.folder) or math.inf,
        to_encode=to_encode,
        to_decode=samples_to_decode(source_tokenizer, to_encode) if pipeline.decoder else {},
    )
    encodings = _encode_with_transformers(tokenizer, use)
    decoded = _run_samples("the text", lambda ids: tokenizer.decode(ids, skip_special_tokens=True), use.to_decode)
    components = tokenizer_components(getattr(tokenizer, "backend_tokenizer", None))

    from_file = open_tokenizer_json(folder, tokenizer, is_source=folder == source.folder)
    if from_file is not None and hasattr(source_tokenizer, "backend_tokenizer"):
        file_behaviour, file_encodings = _file_behaviour(from_file, use, encodings, decoded)
        encodings = _accepting_disagreements(encodings, file_encodings)
    else:
        file_behaviour = dict.fromkeys((_FILE_TRUNCATION, _FILE_PADDING, _FILE_ENCODING, _FILE_DECODING), NOT_COMPARED)

    behaviour = _vocabulary_behaviour(tokenizer, source_tokenizer)
    options = {name: getattr(tokenizer, name, None) for name in _ENCODING_OPTIONS}
    encoding_settings = options | _pick(components, _ENCODING_COMPONENTS)
    behaviour["encoding"] = SampleResults(encodings | replaced_phrases(components), encoding_settings)
    if use.reads_text:
        behaviour |= _batching_behaviour(tokenizer, use)
    if pipeline.decoder:
        decoding_settings = _pick(components, _DECODING_COMPONENTS)
        decoding_settings["clean_up_tokenization_spaces"] = tokenizer.clean_up_tokenization_spaces
        behaviour["decoding"] = SampleResults(decoded, decoding_settings)
        behaviour["chat"] = chat_behaviour(tokenizer, source_tokenizer)
    return behaviour | file_behaviour


def self_disagreement(behaviour: Behaviour) -> str | None:
    """Return a note on a source whose tokenizer.json gives other ids than transformers does, or else None."""
    encoding = behaviour["encoding"]
    assert isinstance(encoding, SampleResults)
    for name, result in encoding.results.items():
        if isinstance(result, AnyOf):
            return f"the source's tokenizer.json and transformers differ on {name}; either is accepted"
    return None


def _vocabulary_behaviour(tokenizer: Any, source_tokenizer: Any) -> dict[str, object]:
    """Return the ids of the special tokens, and the whole vocabulary."""
    behaviour = {f"{role}_id": getattr(tokenizer, f"{role}_id") for role in tokenizer.SPECIAL_TOKENS_ATTRIBUTES}
    vocabulary = tokenizer.get_vocab()
    if source_tokenizer.pad_token_id is None:
        # An export may add a padding token where the source has none.
        behaviour["pad_token_id"] = NOT_COMPARED
        if tokenizer.pad_token not in source_tokenizer.get_vocab():
            vocabulary.pop(tokenizer.pad_token, None)
    behaviour["the vocabulary"] = vocabulary
    return behaviour


def _batching_behaviour(tokenizer: Any, use: _TokenizerUse) -> dict[str, object]:
    """Return how transformers cuts and pads texts, and which inputs it makes beside the ids."""
    max_length = tokenizer.model_max_length
    if not max_length or max_length >= _UNLIMITED:
        # A text that is longer than the model's limit has no answer to change, so an export may cut there.
        max_length = AnyOf(None, (use.longest_input,))
    makes_token_types = "token_type_ids" in tokenizer.model_input_names
    return {
        "model_max_length": max_length,
        "padding_side": tokenizer.padding_side,
        "truncation_side": tokenizer.truncation_side,
        "making an attention_mask": "attention_mask" in tokenizer.model_input_names,
        "making token_type_ids": makes_token_types if use.reads_token_types else NOT_COMPARED,
    }


def _file_behaviour(
    from_file: Any, use: _TokenizerUse, encodings: Behaviour, decoded: Behaviour
) -> tuple[dict[str, object], Behaviour]:
    """Return what a `tokenizers.Tokenizer` does by itself, and its encodings with truncation and padding off.

    An export may hold the source's file or the one that transformers saves, so transformers' results are accepted too.
    Those are `encodings` and `decoded`.
    """
    behaviour: dict[str, object] = {_FILE_TRUNCATION: NOT_COMPARED, _FILE_PADDING: NOT_COMPARED}
    if use.reads_text:
        behaviour[_FILE_TRUNCATION] = _truncation_behaviour(from_file.truncation, use.longest_input)
        behaviour[_FILE_PADDING] = from_file.padding
    from_file.no_truncation()
    from_file.no_padding()

    components = tokenizer_components(from_file)
    file_encodings = _encode_with_file(from_file, use)
    file_decoded = _run_samples("the text", from_file.decode, use.to_decode)
    behaviour[_FILE_ENCODING] = SampleResults(
        _with_alternatives(file_encodings, encodings) | replaced_phrases(components),
        _pick(components, _ENCODING_COMPONENTS),
    )
    behaviour[_FILE_DECODING] = SampleResults(
        _with_alternatives(file_decoded, decoded), _pick(components, _DECODING_COMPONENTS)
    )
    return behaviour, file_encodings


def _truncation_behaviour(truncation: Mapping[str, Any] | None, model_limit: float) -> SampleResults:
    """Return the effect of the truncation that is baked into tokenizer.json. At the model's own limit it has none."""
    results: dict[str, object] = {"the most tokens that a text keeps": model_limit}
    if truncation and truncation["max_length"] < model_limit:
        results["the most tokens that a text keeps"] = truncation["max_length"]
        for key in ("direction", "strategy"):
            results[f"the {key} of the cut"] = truncation[key]
    return SampleResults(results, {"truncation in tokenizer.json": truncation})


def _encode_with_transformers(tokenizer: Any, use: _TokenizerUse) -> dict[str, object]:
    def encode(*texts: str) -> object:
        encoded = tokenizer(
            *texts, return_token_type_ids=use.reads_token_types, return_attention_mask=False, verbose=False
        )
        return _as_result(encoded["input_ids"], encoded.get("token_type_ids"))

    def offsets(*texts: str) -> object:
        return tokenizer(*texts, return_offsets_mapping=True, verbose=False)["offset_mapping"]

    return _encodings_and_offsets(encode, offsets, use)


def _encode_with_file(from_file: Any, use: _TokenizerUse) -> dict[str, object]:
    def encode(*texts: str) -> object:
        encoded = from_file.encode(*texts)
        return _as_result(encoded.ids, encoded.type_ids if use.reads_token_types else None)

    def offsets(*texts: str) -> object:
        return from_file.encode(*texts).offsets

    return _encodings_and_offsets(encode, offsets, use)


def _encodings_and_offsets(
    encode: Callable[..., object], offsets: Callable[..., object], use: _TokenizerUse
) -> dict[str, object]:
    results = _run_samples("the encoding", encode, use.to_encode)
    if use.reads_offsets:
        results |= _run_samples("the list of character offsets", offsets, use.to_encode)
    return results


def _as_result(ids: list[int], token_types: list[int] | None) -> object:
    """Return an encoding as a message should show it: the ids alone, unless some token type is not zero."""
    if token_types and any(token_types):
        return {"input_ids": ids, "token_type_ids": token_types}
    return ids


def _run_samples(what: str, function: Callable[..., object], samples: TokenizerSamples) -> dict[str, object]:
    """Return the function's result for each sample, under a name such as "the encoding of 'a  1'"."""
    results = {}
    for label, arguments in samples.items():
        try:
            results[f"{what} of {label}"] = function(*arguments)
        except Exception as error:
            results[f"{what} of {label}"] = Crash.of(error)
    return results


def _with_alternatives(results: Behaviour, alternatives: Behaviour) -> dict[str, object]:
    return {name: AnyOf(result, (alternatives[name],)) for name, result in results.items()}


def _accepting_disagreements(encodings: Behaviour, file_encodings: Behaviour) -> dict[str, object]:
    """Return transformers' encodings, each with tokenizer.json's as an alternative where that gives other ids."""
    accepted = dict(encodings)
    for name, encoding in encodings.items():
        other = file_encodings[name]
        crashed = isinstance(encoding, Crash) or isinstance(other, Crash)
        if not crashed and encoding != other:
            accepted[name] = AnyOf(encoding, (other,))
    return accepted


def _pick(components: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, object]:
    return {name: components.get(name) for name in names}
