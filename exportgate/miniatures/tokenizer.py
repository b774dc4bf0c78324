"""The small tokenizer that every miniature shares."""

from collections.abc import Mapping
from typing import Any

import tokenizers
import transformers

PAD = 0
EOS = 1
BOS = 2
END_OF_TURN = 3
# The first id that a multimodal config may take for its placeholder tokens.
FIRST_PLACEHOLDER = 5
# The size of a miniature's embedding. As in many real models, the tokenizer has fewer tokens.
VOCABULARY = 384

# In the order of their ids.
_SPECIAL_TOKENS = ["<pad>", "<eos>", "<bos>", "<end>", "<turn>", *(f"<media{number}>" for number in range(11))]
_ADDED_TOKENS = ["<tool>", "</tool>"]
# The merges: these pairs of letters, and a space with each of these letters.
_LETTER_PAIRS = [
    "th",
    "he",
    "in",
    "er",
    "an",
    "re",
    "on",
    "at",
    "en",
    "nd",
    "ti",
    "es",
    "or",
    "te",
    "of",
    "ed",
    "is",
    "it",
]
_FIRST_LETTERS = "abcdefghilmnoprstuvwy"
_BYTE_LEVEL_SPACE = "Ġ"
_CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<turn>{{ message['role'] }}\n{{ message['content'] }}<end>\n"
    "{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def make_tokenizer(pairs: bool = False, renamed: Mapping[str, str] | None = None) -> Any:
    """Return a tokenizer of bytes and a few merges, which can encode any script.

    With `pairs` it is an encoder's: it closes each text, and takes a pair of texts. `renamed` gives other names to
    special and added tokens.
    """
    new_names = renamed or {}
    special_tokens = [new_names.get(token, token) for token in _SPECIAL_TOKENS]
    added_tokens = [new_names.get(token, token) for token in _ADDED_TOKENS]

    backend = tokenizers.Tokenizer(_bpe_model(special_tokens))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = _post_processor(pairs)
    backend.add_special_tokens(special_tokens)
    backend.add_tokens(added_tokens)
    # sentence-transformers would put every text of an encoder into a chat template, if it had one.
    chat_template = None if pairs else _CHAT_TEMPLATE
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>", bos_token="<bos>", chat_template=chat_template
    )


def _bpe_model(special_tokens: list[str]) -> Any:
    merges = [(pair[0], pair[1]) for pair in _LETTER_PAIRS]
    merges += [(_BYTE_LEVEL_SPACE, letter) for letter in _FIRST_LETTERS]
    byte_tokens = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merged_tokens = [left + right for left, right in merges]
    tokens = special_tokens + byte_tokens + merged_tokens
    return tokenizers.models.BPE({token: token_id for token_id, token in enumerate(tokens)}, merges)


def _post_processor(pairs: bool) -> Any:
    special_tokens = [("<bos>", BOS), ("<eos>", EOS)]
    if pairs:
        return tokenizers.processors.TemplateProcessing(
            single="<bos> $A <eos>", pair="<bos> $A <eos> $B:1 <eos>:1", special_tokens=special_tokens
        )
    return tokenizers.processors.TemplateProcessing(single="<bos> $A", special_tokens=special_tokens)
