"""The judging texts in one model's tokens, and which of them are scored first."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from exportgate.metrics.intervals import FEWEST_INPUTS
from exportgate.pipelines.facts import DecoderFacts, Tokens
from exportgate.samples import texts
from exportgate.samples.judging_texts import CONVERSATIONS, KINDS
from exportgate.sources.checkpoint import Checkpoint

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

LEAST_TOKENS = 4000


@dataclass(frozen=True)
class JudgingText:
    kind: str
    label: str
    ids: Tokens
    # How many of them are not scored, being a chat template's system prompt; and whether the first opens any text.
    skipped: int = 0
    opened: bool = False

    def pieces(self, width: int) -> list[tuple[Tokens, int]]:
        """In rows of at most `width`, each with the column from which it is scored."""
        lead = self.ids[: self.opened and width > 1]
        starts = range(width, len(self.ids), width - len(lead))
        later = [(lead + self.ids[at : at + width - len(lead)], len(lead) + max(0, self.skipped - at)) for at in starts]
        return [(ids, first) for ids, first in [(self.ids[:width], self.skipped), *later] if first < len(ids)]


def read_judging_texts(checkpoint: Checkpoint, decoder: DecoderFacts) -> tuple[JudgingText, ...]:
    """This runs in a worker."""
    from exportgate.sources.pretrained import load_tokenizer

    tokenizer = load_tokenizer(checkpoint.folder, checkpoint.trust_remote_code)
    written = [(kind, text) for kind, each in KINDS.items() for text in each]
    # Where random ids stand in for the passage that probes are made of, they do here too.
    if tokenizer is None or tuple(tokenizer(texts.PASSAGE)["input_ids"]) != decoder.passage:
        drawn = (random.Random(text).choices(range(decoder.vocabulary), k=80) for _, text in written)
        return tuple(JudgingText("random ids", f"row {number}", tuple(ids)) for number, ids in enumerate(drawn, 1))
    chats = dict(zip(KINDS["chat"], _chats(tokenizer), strict=False))
    rows = {
        text: tuple(id for id in chats.get(text) or tokenizer(text)["input_ids"] if id < decoder.vocabulary)
        for _, text in written
    }
    # The last token that all the chats share is followed by each one's own first word.
    columns = zip(*(rows[text] for text in chats), strict=False)
    shared = max(0, next((number for number, column in enumerate(columns) if len(set(column)) > 1), 0) - 1)
    return tuple(
        JudgingText(kind, text, ids, shared * (text in chats), ids[0] == tokenizer.bos_token_id)
        for kind, text in written
        if (ids := rows[text])
    )


def first_sample(judging: Sequence[JudgingText]) -> list[JudgingText]:
    """About as many tokens of each kind, until there are enough in all."""
    waiting = {each.kind: [text for text in judging if text.kind == each.kind] for each in judging}
    chosen, tokens, counts = set[JudgingText](), Counter[str](), Counter[str]()
    while kinds := [k for k in waiting if waiting[k] and (tokens.total() < LEAST_TOKENS or counts[k] < FEWEST_INPUTS)]:
        chosen.add(text := waiting[min(kinds, key=tokens.__getitem__)].pop(0))
        tokens[text.kind] += len(text.ids) - text.skipped
        counts[text.kind] += 1
    return [text for text in judging if text in chosen]


def spelled(checkpoint: Checkpoint, rows: Sequence[Tokens]) -> list[str]:
    """This runs in a worker. A token that is part of a character has its name in the vocabulary."""
    from exportgate.sources.pretrained import load_tokenizer

    if (tokenizer := load_tokenizer(checkpoint.folder, checkpoint.trust_remote_code)) is None:
        return ["".join(f" {id}" for id in ids) for ids in rows]
    # SentencePiece drops the space before a text's first word.
    lead = tokenizer("a", add_special_tokens=False)["input_ids"]
    start, found = tokenizer.decode(lead), []
    for ids in rows:
        text = str(tokenizer.decode([*lead, *ids])).removeprefix(start)
        named = len(ids) == 1 and (not text or "\N{REPLACEMENT CHARACTER}" in text)
        found.append(str(tokenizer.convert_ids_to_tokens(ids[0]) or ids[0]) if named else text)
    return found


def _chats(tokenizer: "PreTrainedTokenizerBase") -> list[list[int]]:
    """None if the tokenizer has no template that takes them."""
    roles = ("user", "assistant")
    chats = [[{"role": roles[n % 2], "content": turn} for n, turn in enumerate(turns)] for turns in CONVERSATIONS]
    try:
        said = [tokenizer.apply_chat_template(chat, tokenize=False) for chat in chats]
    except Exception:  # A template is a program, and may raise anything.
        return []
    whole = all(turns[-1] in text for turns, text in zip(CONVERSATIONS, said, strict=True))
    return [tokenizer(text, add_special_tokens=False)["input_ids"] for text in said if whole]
