"""The small tokenizer that every miniature shares."""

from collections.abc import Mapping
from typing import Any

import tokenizers
import transformers

PAD, EOS, BOS, END_OF_TURN = 0, 1, 2, 3
# The first id that a multimodal config may take for its placeholders.
PLACEHOLDERS = 5
VOCABULARY = 384

_SPECIAL = ["<pad>", "<eos>", "<bos>", "<end>", "<turn>", *(f"<media{number}>" for number in range(11))]
_PAIRS = ["th", "he", "in", "er", "an", "re", "on", "at", "en", "nd", "ti", "es", "or", "te", "of", "ed", "is", "it"]
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<turn>{{ message['role'] }}\n{{ message['content'] }}<end>\n"
    "{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def make_tokenizer(pairs: bool = False, renamed: Mapping[str, str] | None = None) -> Any:
    """Bytes and a few merges, so any script can be encoded. Like many real ones, it is smaller than the embedding."""
    names = renamed or {}
    special, added = ([names.get(token, token) for token in tokens] for tokens in (_SPECIAL, ("<tool>", "</tool>")))
    merges = [(pair[0], pair[1]) for pair in _PAIRS] + [("Ġ", letter) for letter in "abcdefghilmnoprstuvwy"]
    pieces = [*special, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({piece: id for id, piece in enumerate(pieces)}, merges))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    # An encoder's text is closed too, and may be a pair.
    frames = {"single": "<bos> $A <eos>", "pair": "<bos> $A <eos> $B:1 <eos>:1"} if pairs else {"single": "<bos> $A"}
    ends = [("<bos>", BOS), ("<eos>", EOS)]
    core.post_processor = tokenizers.processors.TemplateProcessing(**frames, special_tokens=ends)
    core.add_special_tokens(special)
    core.add_tokens(added)
    # sentence-transformers would put every text of an encoder into a template, if it had one.
    template = None if pairs else _TEMPLATE
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>", bos_token="<bos>", chat_template=template
    )
