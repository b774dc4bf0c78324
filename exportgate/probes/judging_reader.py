"""The judging texts in one model's tokens, and which of them are scored first.

Those are the texts of `samples/judging_texts.py`, on which a causal model is scored against the reference.
"""

import itertools
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from exportgate.metrics.intervals import FEWEST_INPUTS
from exportgate.pipelines.facts import DecoderFacts, Tokens
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import TokenPlan
from exportgate.samples import texts
from exportgate.samples.judging_texts import CONVERSATIONS, KINDS
from exportgate.sources.checkpoint import Checkpoint

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# The usual sample has at least this many scored tokens.
LEAST_TOKENS = 4000
# An early look has at least this many, and this many texts of each kind, which is the least that has a spread.
_EARLY_TOKENS = 1000
_EARLY_TEXTS = 2
# The length of a row of random ids that stands in for a text.
_RANDOM_IDS = 80


@dataclass(frozen=True)
class JudgingText:
    """A text on which a causal model is scored, in that model's tokens."""

    kind: str
    label: str
    ids: Tokens
    # How many of the first ids are not scored, being a chat template's system prompt.
    skipped: int = 0
    # Whether the first id is the tokenizer's BOS token.
    opened: bool = False

    def pieces(self, width: int) -> list[tuple[Tokens, int]]:
        """Return the ids in rows of at most `width`, each with the column from which it is scored."""
        # Each later row is opened as the first is, if that leaves room for any text.
        opening = self.ids[:1] if self.opened and width > 1 else ()
        room = width - len(opening)
        rows = [(self.ids[:width], self.skipped)]
        for start in range(width, len(self.ids), room):
            first_scored = len(opening) + max(0, self.skipped - start)
            rows.append((opening + self.ids[start : start + room], first_scored))
        return [(ids, first_scored) for ids, first_scored in rows if first_scored < len(ids)]


def read_judging_texts(checkpoint: Checkpoint, decoder: DecoderFacts) -> tuple[JudgingText, ...]:
    """Return every judging text in the checkpoint's tokens. This runs in a worker."""
    from exportgate.sources.pretrained import load_tokenizer

    tokenizer = load_tokenizer(checkpoint.folder, checkpoint.trust_remote_code)
    written = [(kind, text) for kind, of_kind in KINDS.items() for text in of_kind]
    # Where random ids stand in for the passage that probes are made of, they do here too.
    if tokenizer is None or tuple(tokenizer(texts.PASSAGE)["input_ids"]) != decoder.passage:
        return _random_rows([text for _, text in written], decoder.vocabulary)

    def known(ids: Sequence[int]) -> Tokens:
        return tuple(token for token in ids if token < decoder.vocabulary)

    chats = {text: known(ids) for text, ids in zip(KINDS["chat"], _chats(tokenizer), strict=False)}
    system_prompt = _system_prompt_length(list(chats.values()))
    judging = []
    for kind, text in written:
        ids = chats[text] if text in chats else known(tokenizer(text)["input_ids"])
        skipped = system_prompt if text in chats else 0
        if ids:
            judging.append(JudgingText(kind, text, ids, skipped, opened=ids[0] == tokenizer.bos_token_id))
    return tuple(judging)


def usual_sample(judging: Sequence[JudgingText]) -> list[JudgingText]:
    """Return the texts that are usually scored first."""
    return _sample(judging, LEAST_TOKENS, FEWEST_INPUTS)


def early_sample(judging: Sequence[JudgingText]) -> list[JudgingText]:
    """Return the part of the usual sample on which a very large model is scored before the rest."""
    return _sample(judging, _EARLY_TOKENS, _EARLY_TEXTS)


def _sample(judging: Sequence[JudgingText], least_tokens: int, fewest_of_a_kind: int) -> list[JudgingText]:
    """Return about as many tokens of each kind of text, until there are enough in all, and enough texts of each."""
    waiting: dict[str, list[JudgingText]] = {}
    for text in judging:
        waiting.setdefault(text.kind, []).append(text)
    chosen = set()
    tokens = Counter[str]()
    counts = Counter[str]()
    while True:
        kinds = [kind for kind in waiting if waiting[kind]]
        if tokens.total() >= least_tokens:
            kinds = [kind for kind in kinds if counts[kind] < fewest_of_a_kind]
        if not kinds:
            return [text for text in judging if text in chosen]
        kind = min(kinds, key=tokens.__getitem__)
        text = waiting[kind].pop(0)
        chosen.add(text)
        tokens[kind] += len(text.ids) - text.skipped
        counts[kind] += 1


def judging_pieces(judging: Sequence[JudgingText], natural: Probe) -> list[tuple[JudgingText, Probe, int]]:
    """Return a probe for each piece of each text, with that text and the column from which the piece is scored.

    No piece is longer than the `natural` passage, which is as long as the artifact takes, or longer than any text.
    """
    assert natural.plan
    pieces = []
    for text in judging:
        for ids, start in text.pieces(natural.plan.width):
            probe = replace(natural, name=f"the text {text.label[:40]!r}", plan=TokenPlan.of(ids, keep=len(ids)))
            pieces.append((text, probe, start))
    return pieces


def spelled(checkpoint: Checkpoint, rows: Sequence[Tokens]) -> list[str]:
    """Return each row of ids as text. This runs in a worker."""
    from exportgate.sources.pretrained import load_tokenizer

    tokenizer = load_tokenizer(checkpoint.folder, checkpoint.trust_remote_code)
    if tokenizer is None:
        return ["".join(f" {token}" for token in ids) for ids in rows]
    # SentencePiece drops the space before a text's first word, so each row is decoded after another word.
    lead_ids = tokenizer("a", add_special_tokens=False)["input_ids"]
    lead = tokenizer.decode(lead_ids)
    found = []
    for ids in rows:
        text = str(tokenizer.decode([*lead_ids, *ids])).removeprefix(lead)
        if len(ids) == 1 and (not text or "\N{REPLACEMENT CHARACTER}" in text):
            # A token that is part of a character is given by its name in the vocabulary.
            text = str(tokenizer.convert_ids_to_tokens(ids[0]) or ids[0])
        found.append(text)
    return found


def _random_rows(seeds: Sequence[str], vocabulary: int) -> tuple[JudgingText, ...]:
    rows = []
    for number, seed in enumerate(seeds, 1):
        ids = random.Random(seed).choices(range(vocabulary), k=_RANDOM_IDS)
        rows.append(JudgingText("random ids", f"row {number}", tuple(ids)))
    return tuple(rows)


def _system_prompt_length(chats: Sequence[Tokens]) -> int:
    """Return how many tokens all the chats begin with, less the last, which predicts each one's own first word."""
    for index, column in enumerate(zip(*chats, strict=False)):
        if len(set(column)) > 1:
            return max(0, index - 1)
    return 0


def _chats(tokenizer: "PreTrainedTokenizerBase") -> list[list[int]]:
    """Return the ids of each judging conversation, or nothing if the tokenizer has no template that takes them all."""
    chats = []
    for turns in CONVERSATIONS:
        roles = itertools.cycle(("user", "assistant"))
        messages = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
        try:
            text = tokenizer.apply_chat_template(messages, tokenize=False)
        except Exception:  # A template is a program, and may raise anything.
            return []
        if turns[-1] not in text:
            return []
        chats.append(tokenizer(text, add_special_tokens=False)["input_ids"])
    return chats
