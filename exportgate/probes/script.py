"""The script: all that a server is asked, with the tokens that the source makes of each prompt."""

from dataclasses import dataclass
from datetime import date
from typing import Any

from exportgate.core.private import name_input, private
from exportgate.models.base import Query
from exportgate.pipelines.facts import Tokens
from exportgate.pipelines.items import TextItem
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import TokenPlan
from exportgate.probes.generating_probes import plan_in_steps
from exportgate.tasks.heads.sentence_modules import OUTPUT

# On so many of an embedder's first texts, the usual mistakes of pooling are tried.
TEXTS_FOR_MISTAKES = 4


@dataclass(frozen=True, eq=False)
class Prompt:
    """A text or a chat for a server."""

    # What it is, in words. For one of the user's inputs, its text.
    label: str
    # A text as it is, or a chat as the source's template renders it, less a BOS token that its tokenizer would add.
    text: str
    # What the source is fed.
    ids: Tokens
    messages: tuple[dict[str, Any], ...] = ()
    tools: tuple[dict[str, Any], ...] = ()
    # The ids by the source's tokenizer.json as it is written, where transformers makes others. Either is right.
    other_ids: Tokens = ()
    # The file and line of one of the user's inputs.
    origin: str = ""

    @property
    def name(self) -> str:
        """How a message refers to it."""
        return name_input(self.label, self.origin) if self.origin else self.label

    def quoting(self, words: str) -> str:
        """Return a part of a message that quotes it or its reply. That is private if it is one of the user's inputs."""
        return private(words) if self.origin else words

    def query(self, as_chat: bool) -> Query:
        """Return the query for /chat/completions, or else that for /completions."""
        return Query(chat=self.messages, tools=self.tools) if as_chat else Query(self.text)

    def extra_tokens(self, counted: int) -> int:
        """Return how many more tokens a server has counted in it than the source has."""
        return 0 if counted == len(self.other_ids) else counted - len(self.ids)

    def generating(self, tokens: int) -> Probe:
        """Return the probe of the source's own greedy reply."""
        return Probe(self.name, plan=plan_in_steps([self.ids])).with_plan(generate=tokens)

    def followed_by(self, reply: Tokens, mistake: str = "") -> Probe:
        """Return the probe that forces a reply on the source. Its plan's `keep` is the reply's length."""
        return Probe(self.name, plan=TokenPlan.of(self.ids + reply, keep=len(reply)), mistake=mistake)

    def embedding(self, output: str = OUTPUT) -> Probe:
        """Return the probe of the source's vector."""
        return Probe(self.name, (TextItem(self.label, self.ids),), output=output)


@dataclass(frozen=True)
class LongPrompts:
    """Prompts of about one length. Those of a generating model share all but their last sentence."""

    prompts: tuple[Prompt, ...]
    # The first of them, with another fact at its start. An embedder's has another end.
    variant: Prompt

    @property
    def length(self) -> int:
        """The first one's length in tokens."""
        return len(self.prompts[0].ids)


@dataclass(frozen=True)
class Script:
    """The prompts for one model. If the source has a chat template, all are chats but `texts`."""

    # The loss is measured on the first of these, and on the rest if those cannot settle a budget.
    scored: tuple[Prompt, ...]
    further: tuple[Prompt, ...] = ()
    own: tuple[Prompt, ...] = ()
    # How many of the user's inputs are not among `own`, being too many or too long.
    own_left_out: int = 0
    # Samples for the tokenizer: as they are, and each as a user's message.
    texts: tuple[Prompt, ...] = ()
    texts_in_chats: tuple[Prompt, ...] = ()
    # Samples for the template, which reach its usual branches.
    chats: tuple[Prompt, ...] = ()
    # The longest prompts that the source answers, and then shorter ones for a server that refuses those.
    at_length: tuple[LongPrompts, ...] = ()
    # The source answers none of these. The first are within its context, and the last is not.
    very_long: LongPrompts | None = None
    too_long: Prompt | None = None
    # Plain prose, from which timed prompts of any length are cut.
    prose: Prompt | None = None
    # The most tokens in a reply.
    reply_tokens: int = 0
    # What the source's generation settings ask for, and a server may therefore apply.
    repetition_penalty: float = 1.0
    # The text of the BOS token, if the tokenizer adds one to a text.
    bos: str = ""
    # The day on which its chats were rendered, if the chat template writes the date into them.
    day: date | None = None

    @property
    def is_out_of_date(self) -> bool:
        """Whether a server that renders its chats today gives them another date."""
        return self.day is not None and self.day != date.today()

    @property
    def embeds(self) -> bool:
        """Whether it is for an embedder, which gives no replies."""
        return not self.reply_tokens

    @property
    def answered(self) -> list[Prompt]:
        """All the prompts that the source may be asked to answer."""
        long = [prompt for tier in self.at_length for prompt in (*tier.prompts, tier.variant)]
        return [*self.scored, *self.further, *self.own, *long]
