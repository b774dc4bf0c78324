"""What a folder's tokenizer does: through transformers, and as the tokenizers library serves tokenizer.json."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from exportgate.audit.settings.behaviour import Behaviour, Either, Outputs, Refusal
from exportgate.audit.settings.chat import chat_behaviour
from exportgate.core.digests import value_digest
from exportgate.core.errors import GateError, summarise
from exportgate.pipelines.pipeline import Pipeline
from exportgate.samples import texts
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.config_files import longest_input

_EDGES = (
    # transformers 5.27 drops the Digits step of SmolLM2's tokenizer.json, which shows after two spaces.
    "a  1",
    "MiXed CASE, \u0130stanbul, Stra\xdfe",
    "caf\xe9 cafe\u0301 \xc5ngstr\xf6m",
    "\ufb01ne \uff21\uff22 x\xb2 \u2460 \u2026",
    "  two  spaces,\ta tab\n\nand\xa0no\u3000break\r\n ",
    "zero\u200bwidth soft\xadhyphen bell\x07 nul\x00 \ufffd",
    "``Don't,'' she said . It 's 1234567 or 3.14 ... isn't it ?!",
    "pneumono" * 20,
    " ",
    "",
)
# All that a normaliser or a splitter treats apart. The other ideographs and Hangul behave as those in the scripts do.
_CHARACTERS = ((0, 0x3400), (0xF900, 0x10000), (0x1D400, 0x1D800), (0x1F100, 0x1F700))
_ENCODING = ("do_lower_case", "add_prefix_space", "split_special_tokens")
_STAGES = ("normalizer", "pre_tokenizer", "model", "post_processor", "added_tokens")
# transformers writes 1e30 for no limit.
_UNLIMITED = 1e9


def tokenizer_behaviour(folder: Path, source: Checkpoint, pipeline: Pipeline, segments: bool) -> Behaviour | None:
    """On inputs made from the source's vocabulary. `segments` says whether the model reads token_type_ids."""
    from exportgate.sources.pretrained import load_tokenizer

    encodes = bool(pipeline.encoder and "input_ids" in pipeline.encoder.inputs)
    if not encodes and not pipeline.decoder:
        return None
    tokenizer, original = (load_tokenizer(each, source.trust_remote_code) for each in (folder, source.folder))
    if tokenizer is None or original is None:
        return None
    vocabulary, known = tokenizer.get_vocab(), original.get_vocab()
    found: dict[str, object] = {
        name: getattr(tokenizer, name) for name in (f"{role}_id" for role in tokenizer.SPECIAL_TOKENS_ATTRIBUTES)
    }
    if original.pad_token_id is None:
        # An export may add a padding token where the source has none.
        found["pad_token_id"] = ...
        if tokenizer.pad_token not in known:
            vocabulary.pop(tokenizer.pad_token, None)
    rows = _chunks(sorted(known.values()), 256)
    samples, loaded = _samples(original, rows, encodes), _stages(getattr(tokenizer, "backend_tokenizer", None))

    def encode(*parts: str) -> object:
        encoded = tokenizer(*parts, return_token_type_ids=segments, return_attention_mask=False, verbose=False)
        return _encoding(encoded["input_ids"], encoded.get("token_type_ids"))

    encoded = _results("the encoding", encode, samples)
    options = {name: getattr(tokenizer, name, None) for name in _ENCODING}
    encoding = Outputs(encoded | _replacements(loaded), options | {name: loaded.get(name) for name in _STAGES})
    found |= {"the vocabulary": vocabulary, "encoding": encoding}
    limit = longest_input(source.folder) or math.inf
    if encodes or not pipeline.encoder:
        length = tokenizer.model_max_length if tokenizer.model_max_length < _UNLIMITED else None
        found |= {
            # A text that is longer than the model's limit has no answer to change.
            "model_max_length": length or Either(None, (limit,)),
            "padding_side": tokenizer.padding_side,
            "truncation_side": tokenizer.truncation_side,
            "making an attention_mask": "attention_mask" in tokenizer.model_input_names,
            "making token_type_ids": "token_type_ids" in tokenizer.model_input_names if segments else ...,
        }
    if pipeline.decoder:
        ids = {label: (original(*parts, verbose=False)["input_ids"],) for label, parts in list(samples.items())[:24]}
        ids |= {f"ids {row[0]} to {row[-1]}": (row,) for row in rows}
        decoded = _results("the text", lambda row: tokenizer.decode(row, skip_special_tokens=True), ids)
        causes = {name: loaded.get(name) for name in ("decoder", "added_tokens")}
        causes["clean_up_tokenization_spaces"] = tokenizer.clean_up_tokenization_spaces
        found |= {"decoding": Outputs(decoded, causes), "chat": chat_behaviour(tokenizer, original)}
    else:
        ids, decoded = {}, {}
    names = "truncating", "padding in tokenizer.json", "encoding with tokenizer.json", "decoding with tokenizer.json"
    if (file := _file(folder, tokenizer, folder == source.folder)) is None or not hasattr(
        original, "backend_tokenizer"
    ):
        return found | dict.fromkeys(names, ...)
    cut, padding = file.truncation or {}, file.padding
    file.no_truncation()
    file.no_padding()
    stages, kept = _stages(file), min(cut.get("max_length", math.inf), limit)

    def serve(*parts: str) -> object:
        result = file.encode(*parts)
        return _encoding(result.ids, result.type_ids if segments else None)

    # transformers rebuilds many tokenizers from their class, and saves the result. Either is right in an export.
    by_file = _results("the encoding", serve, samples)
    served = _either(by_file, encoded) | _replacements(stages)
    disputed = {name: Either(encoded[name], (by_file[name],)) for name in _disputed(encoded, by_file)}
    found["encoding"] = replace(encoding, results={**encoding.results, **disputed})
    how = {f"the {key} of the cut": cut[key] for key in ("direction", "strategy") if kept < limit}
    direct = [
        Outputs({"the most tokens that a text keeps": kept, **how}, {"truncation in tokenizer.json": cut or None}),
        padding,
        Outputs(served, {name: stages[name] for name in _STAGES}),
        Outputs(
            _either(_results("the text", file.decode, ids), decoded),
            {name: stages[name] for name in ("decoder", "added_tokens")},
        ),
    ]
    if pipeline.encoder and not encodes:
        direct[:2] = ..., ...
    return found | dict(zip(names, direct, strict=True))


def self_disagreement(behaviour: Behaviour) -> str | None:
    """Return a note on a source whose tokenizer.json gives other ids than transformers does, or else None."""
    encoding = behaviour["encoding"]
    assert isinstance(encoding, Outputs)
    disputed = [name for name, result in encoding.results.items() if isinstance(result, Either)]
    if not disputed:
        return None
    return f"the source's tokenizer.json and transformers differ on {disputed[0]}; either is accepted"


def _disputed(one: Behaviour, other: Behaviour) -> list[str]:
    """Return the names of the results that both give, and give differently."""
    answered = [name for name in one if not isinstance(one[name], Refusal) and not isinstance(other[name], Refusal)]
    return [name for name in answered if one[name] != other[name]]


def _samples(original: Any, rows: Sequence[Sequence[int]], pairs: bool) -> dict[str, tuple[str, ...]]:
    samples: dict[str, tuple[str, ...]] = {repr(t[:30]): (t,) for t in (*_EDGES, *texts.MULTILINGUAL, texts.PASSAGE)}
    samples |= {"a pair of texts": texts.OPENINGS} if pairs else {}
    for tokens in _chunks(sorted(original.get_added_vocab()), 32):
        # An added token may take the spaces beside it, match only as a word, or match in another case.
        samples[f"added tokens from {tokens[0]!r}"] = ("".join(f"a {t} b{t}c {t.swapcase()}\n" for t in tokens),)
    for codes in _chunks([code for span in _CHARACTERS for code in range(*span)], 128):
        samples[f"characters from U+{codes[0]:04X}"] = (" ".join(f"a{chr(code)}" for code in codes),)
    return samples | {f"the words with ids {row[0]} to {row[-1]}": (original.decode(row),) for row in rows}


def _results(what: str, function: Callable[..., object], inputs: Mapping[str, Sequence[Any]]) -> dict[str, object]:
    results = {}
    for label, arguments in inputs.items():
        try:
            results[f"{what} of {label}"] = function(*arguments)
        except Exception as error:
            results[f"{what} of {label}"] = Refusal(summarise(error, 80))
    return results


def _encoding(ids: list[int], segments: list[int] | None) -> object:
    return {"input_ids": ids, "token_type_ids": segments} if segments and any(segments) else ids


def _either(results: Behaviour, others: Behaviour) -> dict[str, object]:
    return {name: Either(value, (others[name],)) for name, value in results.items()}


def _file(folder: Path, tokenizer: Any, is_source: bool) -> Any:
    """A source with no tokenizer.json stands for the one that transformers would save."""
    from tokenizers import Tokenizer

    if not (file := folder / "tokenizer.json").is_file():
        backend = getattr(tokenizer, "backend_tokenizer", None) if is_source else None
        return backend and Tokenizer.from_str(backend.to_str())
    try:
        return Tokenizer.from_file(str(file))
    except Exception as error:
        raise GateError(f"The tokenizers library cannot read {file}: {summarise(error)}. Save it again.") from None


def _stages(backend: Any) -> dict[str, Any]:
    """Its settings, with the long tables in short."""
    if backend is None:
        return {}
    stages: dict[str, Any] = json.loads(backend.to_str())
    for name in {"vocab", "merges"} & stages["model"].keys():
        stages["model"][name] = f"{len(stages['model'][name])} with digest {value_digest(stages['model'][name])[:8]}"
    return stages | {"added_tokens": {token["content"]: token for token in stages["added_tokens"]}}


def _replacements(stages: Mapping[str, Any]) -> dict[str, object]:
    """A normaliser may replace a phrase that no sample has."""
    steps, found = [stages.get("normalizer") or {}], {}
    for step in steps:
        steps += step.get("normalizers", ())
        if len(phrase := step.get("pattern", {}).get("String", "")) > 1 and phrase != step["content"]:
            found[f"what replaces {phrase!r}"] = step["content"]
    return found


def _chunks(values: Sequence[Any], size: int) -> list[Sequence[Any]]:
    return [values[start : start + size] for start in range(0, len(values), size)]
