"""Holds the tokenizer in a GGUF file, as llama.cpp runs it, and the file's chat template against the source's.

llama.cpp has tokenizers of its own making, which differ from the source's on some rare characters whatever the file
says. So where the two differ, the source is converted afresh. What differs with that file too is the engine's doing,
and fails only on the user's inputs, and on ordinary text in a script that the vocabulary is made for.
"""

import copy
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from exportgate.audit.settings.behaviour import AnyOf, Behaviour, Crash, compare
from exportgate.audit.settings.chat import chat_behaviour
from exportgate.audit.settings.tokenizer_json import open_tokenizer_json
from exportgate.audit.settings.tokenizer_samples import is_made_for, ordinary_samples, samples_to_encode
from exportgate.core.findings import Findings
from exportgate.core.private import private
from exportgate.llamacpp.converter import ConversionError, convert_vocabulary
from exportgate.llamacpp.engine import EngineError, EngineModel
from exportgate.llamacpp.header import GgufFile, read_gguf
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.pretrained import load_tokenizer

_TEMPLATE = "tokenizer.chat_template"
_MOST_KEYS_NAMED = 3


@dataclass(frozen=True)
class _Sample:
    """One call of a tokenizer, with the source's result."""

    ask: Callable[[EngineModel], object]
    expected: object
    # Whether a difference is a fault even if it is the engine's own doing.
    must_agree: bool
    is_private: bool = False


def compare_tokenizer(gguf: GgufFile, source: Checkpoint, generates: bool, own_texts: Mapping[str, str]) -> Findings:
    """Return how the file's tokenizer, and for a model that `generates` its chat template, differ from the source's.

    `own_texts` are the user's inputs, each under its file and line.
    """
    tokenizer = load_tokenizer(source.folder, source.trust_remote_code)
    if tokenizer is None:
        return Findings(0, not_checked=["its tokenizer, since the source has none"])
    samples = dict(_samples(tokenizer, source, generates, own_texts))
    results = _results(EngineModel(gguf.parts[0], only_vocabulary=True), samples)
    differing = {name: sample for name, sample in samples.items() if _difference(name, results, sample)}
    of_encoding = _explain(differing, results, gguf, source) if differing else Findings(0)
    if not generates or not tokenizer.chat_template:
        return replace(of_encoding, compared=len(samples))

    of_chat = _compare_chat(gguf, tokenizer)
    return replace(
        of_encoding,
        compared=len(samples) + of_chat.compared,
        problems=[*of_encoding.problems, *of_chat.problems],
        not_checked=["llama.cpp's own Jinja, since the file's chat template was rendered by transformers"],
    )


def _samples(
    tokenizer: Any, source: Checkpoint, generates: bool, own_texts: Mapping[str, str]
) -> Iterator[tuple[str, _Sample]]:
    """Yield each sample with its name, the ordinary texts first."""
    from_file = open_tokenizer_json(source.folder, tokenizer, is_source=True)
    if from_file is not None:
        from_file.no_truncation()
        from_file.no_padding()

    def ids_of(text: str) -> AnyOf:
        # A source may disagree with its own tokenizer.json, and then either is right.
        by_file = () if from_file is None else (from_file.encode(text).ids,)
        return AnyOf(tokenizer(text, verbose=False)["input_ids"], by_file)

    ordinary = ordinary_samples()
    for label, (text,) in {**ordinary, **samples_to_encode(tokenizer, with_pair=False)}.items():
        must_agree = label in ordinary and is_made_for(tokenizer, text)
        yield f"the encoding of {label}", _Sample(_encoding_of(text), ids_of(text), must_agree)
        if generates and label in ordinary:
            ids = tokenizer(text, verbose=False)["input_ids"]
            decoded = tokenizer.decode(ids, skip_special_tokens=True).strip()
            yield f"the text of the ids of {label}", _Sample(_text_of(ids), decoded, must_agree=False)
    for text, token in _marks_of_chat(tokenizer).items():
        yield f"whether {text} is read as one token", _Sample(_has_token(text, token), True, must_agree=generates)
    for origin, text in own_texts.items():
        yield f"the encoding of {origin}", _Sample(_encoding_of(text), ids_of(text), must_agree=True, is_private=True)


def _marks_of_chat(tokenizer: Any) -> dict[str, int]:
    """Return the id of each special token that the chat template writes, such as <|im_start|>, by its text."""
    template = str(tokenizer.chat_template or "")
    added = tokenizer.added_tokens_decoder.items()
    return {token.content: number for number, token in added if token.special and token.content in template}


def _has_token(text: str, token: int) -> Callable[[EngineModel], object]:
    return lambda engine: token in engine.tokenize(text)


def _encoding_of(text: str) -> Callable[[EngineModel], object]:
    return lambda engine: engine.tokenize(text)


def _text_of(ids: list[int]) -> Callable[[EngineModel], object]:
    return lambda engine: engine.detokenize(ids).strip()


def _results(engine: EngineModel, samples: Mapping[str, _Sample]) -> dict[str, object]:
    results = {}
    for name, sample in samples.items():
        try:
            results[name] = sample.ask(engine)
        except EngineError as error:
            results[name] = Crash.of(error)
    return results


def _difference(name: str, results: Behaviour, sample: _Sample) -> str:
    """Return a sentence on how one result differs from the source's, or "" if it does not."""
    sentence = "".join(compare({name: results[name]}, {name: sample.expected}).problems)
    return private(sentence, instead=f"{name} differs.") if sentence and sample.is_private else sentence


def _explain(differing: Mapping[str, _Sample], results: Behaviour, gguf: GgufFile, source: Checkpoint) -> Findings:
    """Return whether some differing samples are a fault, and whose."""

    def first_of(names: list[str]) -> str:
        example = _difference(names[0], results, differing[names[0]])
        return f"In llama.cpp, {len(names)} of {len(results)} results differ: {example}"

    needed = [name for name, sample in differing.items() if sample.must_agree]
    fresh = _convert_afresh(source, differing)
    if fresh is None:
        if needed:
            return Findings(len(differing), [first_of(needed)])
        unknown = "These inputs are rare, and the converter cannot show whether any file of this source gets them."
        cure = "Set up a llama.cpp that converts the source, or accept this check."
        return Findings(len(differing), doubt=f"{first_of(list(differing))} {unknown} {cure}")

    fresh_metadata, fresh_results = fresh
    if of_this_file := [name for name in differing if results[name] != fresh_results[name]]:
        keys = list(_differing_keys(gguf.metadata, fresh_metadata))[:_MOST_KEYS_NAMED]
        return Findings(len(differing), [" ".join([*keys, first_of(of_this_file)])])
    if needed:
        whose = "A fresh conversion does the same, so the fault is llama.cpp's or its converter's."
        return Findings(len(differing), [f"{first_of(needed)} {whose}"])
    note = f"llama.cpp's tokenizer differs on {len(differing)} rare or foreign inputs, such as {next(iter(differing))}"
    return Findings(len(differing), notes=[note])


def _convert_afresh(source: Checkpoint, samples: Mapping[str, _Sample]) -> tuple[Mapping[str, Any], Behaviour] | None:
    """Return the metadata of the source's tokenizer as the converter writes it, and its results. None if that fails."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "vocabulary.gguf")
        try:
            convert_vocabulary(source, file)
            return read_gguf(file).metadata, _results(EngineModel(file, only_vocabulary=True), samples)
        except (ConversionError, EngineError):
            return None


def _differing_keys(found: Mapping[str, Any], wanted: Mapping[str, Any]) -> Iterator[str]:
    """Yield a sentence for each key of the tokenizer that differs, with both values."""
    for key in {**wanted, **found}:
        ours, theirs = found.get(key), wanted.get(key)
        # Further end tokens change no encoding.
        if not key.startswith("tokenizer.ggml.") or ours == theirs or ".eom_" in key or ".eot_" in key:
            continue
        if not isinstance(ours, list) or not isinstance(theirs, list):
            yield f"{key} is {_shown(ours)}, and the source's is {_shown(theirs)}."
            continue
        index = next((index for index, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]), None)
        if index is None:
            yield f"{key} has {len(ours):,} entries, and the source's has {len(theirs):,}."
        else:
            yield f"{key}[{index}] is {ours[index]!r}, and the source's is {theirs[index]!r}."


def _shown(value: object) -> str:
    if isinstance(value, list):
        return f"a list of {len(value):,}"
    return "absent" if value is None else repr(value)


def _compare_chat(gguf: GgufFile, tokenizer: Any) -> Findings:
    """Return how the file's chat templates render the sample conversations otherwise than the source's do."""
    if _TEMPLATE not in gguf.metadata:
        return Findings(1, [f"{_TEMPLATE} is not in the file, and the source has one. A server would use another."])
    templates = {"default": gguf.metadata[_TEMPLATE]}
    for key, template in gguf.metadata.items():
        if key.startswith(f"{_TEMPLATE}."):
            templates[key.removeprefix(f"{_TEMPLATE}.")] = template

    as_in_file = copy.deepcopy(tokenizer)
    as_in_file.chat_template = templates
    # A template reads these two from the file too.
    changed_keys = []
    for role in ("bos", "eos"):
        key = f"tokenizer.ggml.{role}_token_id"
        of_source = getattr(tokenizer, f"{role}_token_id")
        if key in gguf.metadata and of_source not in (None, gguf.metadata[key]):
            setattr(as_in_file, f"{role}_token", tokenizer.convert_ids_to_tokens(gguf.metadata[key]))
            changed_keys.append(f"{key} is {gguf.metadata[key]}, and the source's is {of_source}. ")

    found = compare({"chat": chat_behaviour(as_in_file, tokenizer)}, {"chat": chat_behaviour(tokenizer, tokenizer)})
    problems = []
    for problem in found.problems:
        cause = "tokenizer." if problem.startswith("chat_template") else "".join(changed_keys)
        problems.append(cause + problem)
    return Findings(found.compared, problems)
