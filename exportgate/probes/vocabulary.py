"""How each of the source's tokens is spelt, since most servers name a token only by its text."""

import re
from dataclasses import dataclass
from functools import cached_property

from exportgate.sources.checkpoint import Checkpoint

ILLEGIBLE = "\N{REPLACEMENT CHARACTER}"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


@dataclass(frozen=True)
class Vocabulary:
    """The bytes of each token, by its id. A token that is part of a character has no text, but it has bytes."""

    spellings: tuple[bytes, ...] = ()
    # Special and added tokens, such as <|im_end|> and <think>. Servers leave these out of a reply's text.
    marks: frozenset[int] = frozenset()

    def spell(self, token: int) -> bytes:
        """Return a token's bytes. An embedding may have rows that stand for no token, and those have none."""
        return self.spellings[token] if 0 <= token < len(self.spellings) else b""

    def visible(self, token: int) -> bytes:
        """Return what a token adds to a reply's text."""
        return b"" if token in self.marks else self.spell(token)

    def is_legible(self, token: int) -> bool:
        """Return whether any server can name a token by its text: it is no mark, and no part of a character."""
        return self.find(self.visible(token).decode(errors="replace").encode()) == token

    def word(self, token: int) -> str:
        """Return a token's text, for a message."""
        return self.spell(token).decode(errors="replace")

    def find(self, spelling: bytes) -> int | None:
        """Return the id of the token that is spelt so. A server's mark for part of a character stands for none."""
        if not spelling or ILLEGIBLE.encode() in spelling:
            return None
        return self._ids.get(spelling)

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        # SentencePiece has single bytes twice, and the later one is that which a model uses.
        return {spelling: token for token, spelling in enumerate(self.spellings)}


def read_vocabulary(checkpoint: Checkpoint) -> Vocabulary:
    """Return the spellings of a checkpoint's tokenizer. This runs in a worker."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    from exportgate.sources.pretrained import load_tokenizer

    tokenizer = load_tokenizer(checkpoint.folder, checkpoint.trust_remote_code)
    assert tokenizer is not None
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    # SentencePiece drops the space before a text's first word, so each token is decoded after another word.
    lead_ids = tokenizer("a", add_special_tokens=False)["input_ids"]
    lead = tokenizer.decode(lead_ids)
    spellings = []
    for token in range(len(tokenizer)):
        text = tokenizer.decode([*lead_ids, token], clean_up_tokenization_spaces=False).removeprefix(lead)
        name = tokenizer.convert_ids_to_tokens(token) or ""
        if ILLEGIBLE not in text:
            spellings.append(text.encode())
        elif single_byte := _BYTE_TOKEN.fullmatch(name):
            spellings.append(bytes.fromhex(single_byte[1]))
        else:
            spellings.append(bytes(byte_of[letter] for letter in name if letter in byte_of))
    added = tokenizer.added_tokens_decoder.items()
    marks = {number for number, token in added if token.special or re.fullmatch(r"</?\w+>", token.content)}
    return Vocabulary(tuple(spellings), frozenset(marks))
