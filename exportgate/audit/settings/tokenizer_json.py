"""Opens a tokenizer.json with the tokenizers library, and summarises the components that it is made of."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from exportgate.core.digests import value_digest
from exportgate.core.errors import GateError, summarise

_TABLE_DIGEST_LENGTH = 8


def open_tokenizer_json(folder: Path, tokenizer: Any, is_source: bool) -> Any:
    """Return the `tokenizers.Tokenizer` in the folder's tokenizer.json, or None if there is none.

    A source with no such file stands for the one that transformers would save from `tokenizer`.
    """
    from tokenizers import Tokenizer

    file = folder / "tokenizer.json"
    if file.is_file():
        try:
            return Tokenizer.from_file(str(file))
        except Exception as error:
            raise GateError(f"The tokenizers library cannot read {file}: {summarise(error)}. Save it again.") from None
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if is_source and backend is not None:
        return Tokenizer.from_str(backend.to_str())
    return None


def tokenizer_components(backend: Any) -> dict[str, Any]:
    """Return the settings of a `tokenizers.Tokenizer`'s normalizer, model and so on, with long tables as digests."""
    if backend is None:
        return {}
    components: dict[str, Any] = json.loads(backend.to_str())
    model = components["model"]
    for table in ("vocab", "merges"):
        if table in model:
            model[table] = f"{len(model[table])} with digest {value_digest(model[table])[:_TABLE_DIGEST_LENGTH]}"
    components["added_tokens"] = {token["content"]: token for token in components["added_tokens"]}
    return components


def merges_of(tokenizer: Any) -> list[str]:
    """Return a BPE tokenizer's merges, as the lines of merges.txt. Any other tokenizer has none."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        return []
    return [" ".join(pair) for pair in json.loads(backend.to_str())["model"].get("merges", ())]


def replaced_phrases(components: Mapping[str, Any]) -> dict[str, object]:
    """Return each phrase that the normalizer replaces with its replacement, since the samples may not contain it."""
    replacements = {}
    waiting = [components.get("normalizer") or {}]
    while waiting:
        normalizer = waiting.pop(0)
        waiting += normalizer.get("normalizers", ())
        phrase = normalizer.get("pattern", {}).get("String", "")
        # The samples cover single characters.
        if len(phrase) > 1 and phrase != normalizer["content"]:
            replacements[f"what replaces {phrase!r}"] = normalizer["content"]
    return replacements
