"""Makes the inputs that both sides' tokenizers are given, from fixed texts and from the source's vocabulary."""

import unicodedata
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from exportgate.samples import texts

# The arguments of one call for each sample, by a label that reads well in a sentence.
TokenizerSamples = Mapping[str, tuple[Any, ...]]

_EDGE_CASES = (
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
# The code points that a normalizer or a pre-tokenizer may treat specially. The ranges leave out most ideographs and
# Hangul, which behave as those in the multilingual texts do.
_CODE_POINT_RANGES = ((0, 0x3400), (0xF900, 0x10000), (0x1D400, 0x1D800), (0x1F100, 0x1F700))
# Samples are short enough that a message can say roughly where two tokenizers differ.
_IDS_PER_SAMPLE = 256
_CHARACTERS_PER_SAMPLE = 128
_ADDED_TOKENS_PER_SAMPLE = 32
_LABEL_LENGTH = 30
# The encodings of only the first samples are decoded, since every id is decoded anyway.
_ENCODINGS_DECODED = 24


def samples_to_encode(source_tokenizer: Any, with_pair: bool) -> TokenizerSamples:
    """Return texts that hold edge cases, every added token, many code points and every word of the vocabulary."""
    samples = _labelled([*_EDGE_CASES, *texts.MULTILINGUAL, texts.PASSAGE])
    if with_pair:
        samples["a pair of texts"] = texts.OPENINGS
    for tokens in _chunks(sorted(source_tokenizer.get_added_vocab()), _ADDED_TOKENS_PER_SAMPLE):
        # An added token may take the spaces beside it, match only as a word, or match in another case.
        text = "".join(f"a {token} b{token}c {token.swapcase()}\n" for token in tokens)
        samples[f"added tokens from {tokens[0]!r}"] = (text,)
    code_points = [code for start, end in _CODE_POINT_RANGES for code in range(start, end)]
    for codes in _chunks(code_points, _CHARACTERS_PER_SAMPLE):
        text = " ".join(f"a{chr(code)}" for code in codes)
        samples[f"characters from U+{codes[0]:04X}"] = (text,)
    for ids in _runs_of_ids(source_tokenizer):
        samples[f"the words with ids {ids[0]} to {ids[-1]}"] = (source_tokenizer.decode(ids),)
    return samples


# A vocabulary has a script if this share of a text's tokens are longer than one letter.
_LEAST_SHARE_OF_WORDS = 0.1


def ordinary_samples() -> TokenizerSamples:
    """Return those of the samples to encode that are ordinary text, and the empty one, which shows a BOS."""
    return _labelled(["", texts.PASSAGE, *texts.MULTILINGUAL])


def _labelled(sample_texts: Sequence[str]) -> dict[str, tuple[str, ...]]:
    return {repr(text[:_LABEL_LENGTH]): (text,) for text in sample_texts}


def samples_to_decode(source_tokenizer: Any, text_samples: TokenizerSamples) -> TokenizerSamples:
    """Return lists of ids: the source's encodings of the first text samples, and then its whole vocabulary."""
    samples = {}
    for label, sample_texts in islice(text_samples.items(), _ENCODINGS_DECODED):
        samples[label] = (source_tokenizer(*sample_texts, verbose=False)["input_ids"],)
    for ids in _runs_of_ids(source_tokenizer):
        samples[f"ids {ids[0]} to {ids[-1]}"] = (ids,)
    return samples


def _runs_of_ids(tokenizer: Any) -> list[Sequence[int]]:
    return _chunks(sorted(tokenizer.get_vocab().values()), _IDS_PER_SAMPLE)


def _chunks(values: Sequence[Any], size: int) -> list[Sequence[Any]]:
    return [values[start : start + size] for start in range(0, len(values), size)]


def is_made_for(tokenizer: Any, text: str) -> bool:
    """Return whether a vocabulary has words of a text's script, and not only its letters or its bytes.

    English BERT has Devanagari's letters and no word of Hindi. It spells such text out, and drops its vowel signs.
    """
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    if len(ids) > len(text) or tokenizer.unk_token_id in ids:
        return False
    # In Chinese and Japanese, one character may well be a word.
    if any(unicodedata.east_asian_width(character) == "W" for character in text):
        return True
    words = [tokenizer.decode([token]).removeprefix("##").strip() for token in ids]
    return sum(len(word) > 1 for word in words) >= _LEAST_SHARE_OF_WORDS * len(words)
