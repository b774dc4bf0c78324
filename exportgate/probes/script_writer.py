"""Writes a model's script with its tokenizer. This runs in a worker."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date
from typing import Any

from exportgate.audit.settings.chat_samples import TOOLS, sample_conversations
from exportgate.audit.settings.tokenizer_json import open_tokenizer_json
from exportgate.audit.settings.tokenizer_samples import is_made_for
from exportgate.core.errors import GateError
from exportgate.inputs.files import read_texts
from exportgate.models.source import SourceModel
from exportgate.probes.script import LongPrompts, Prompt, Script
from exportgate.samples import judging_texts, server_texts, texts
from exportgate.sources.config_files import longest_input, read_json
from exportgate.sources.pretrained import load_tokenizer
from exportgate.tasks.heads.sentence_modules import SentenceModules, settings_of

_REPLY_TOKENS = 32
_SCORED_PROMPTS = 24
_MOST_OWN_INPUTS = 100
# How many words of a paragraph make a prompt for a model that has no chat template.
_OPENING_WORDS = 8
# A server that refuses the long prompts is sent others, of this share of their length.
_SHORTER = 1 / 4
# No prompt under this length is worth calling long.
_SHORTEST_LONG_PROMPT = 96
# In times probe_length: how far the long prompts go to get well past a window, and the length of the very long one.
# With the default probe_length, that is past Ollama's default context of 4,096.
_FURTHEST_WINDOW = 4
_VERY_LONG = 5
# The prompt that is too long has this many times the model's positions, up to the most tokens that are ever sent.
_TOO_LONG = 1.2
_MOST_TOKENS = 320_000
# Tokens that are kept free, since a text that is cut between tokens may be tokenized into a few more.
_SLACK = 8


def write_script(source: SourceModel, probe_length: int) -> Script:
    """Return the script for a causal language model or an embedder."""
    tokenizer = load_tokenizer(source.checkpoint.folder, source.checkpoint.trust_remote_code)
    if tokenizer is None:
        raise GateError("The source has no tokenizer, and a server takes text. Save its tokenizer in its folder.")
    if source.facts.decoder:
        return _GenerationWriter(source, tokenizer).script(probe_length)
    return _EmbeddingWriter(source, tokenizer).script()


class _Writer:
    """Makes prompts of plain text."""

    def __init__(self, source: SourceModel, tokenizer: Any) -> None:
        self.source = source
        self.tokenizer = tokenizer
        self._as_written = open_tokenizer_json(source.checkpoint.folder, tokenizer, is_source=True)
        if self._as_written is not None:
            self._as_written.no_truncation()
            self._as_written.no_padding()
        # Prose that both of the source's tokenizers read alike.
        paragraphs = (*judging_texts.EVERYDAY, *judging_texts.TECHNICAL)
        self.paragraphs = [each for each in paragraphs if not self.plain(each).other_ids] or list(paragraphs)

    def plain(self, text: str, label: str = "", special_tokens: bool = True) -> Prompt:
        """Return a text as it is. Its label is its first words, unless one is given."""
        ids = tuple(self.tokenizer(text, add_special_tokens=special_tokens, verbose=False)["input_ids"])
        other_ids = ids
        if self._as_written is not None:
            other_ids = tuple(self._as_written.encode(text, add_special_tokens=special_tokens).ids)
        return Prompt(label or repr(text[:60]), text, ids, other_ids=() if other_ids == ids else other_ids)

    def tokenizer_samples(self) -> list[str]:
        """Return awkward texts, and some in each language that the vocabulary is made for."""
        return [*server_texts.TOKENIZED, *(text for text in texts.MULTILINGUAL if is_made_for(self.tokenizer, text))]

    def filler(self, tokens: int) -> str:
        """Return prose of about so many tokens."""
        prose = "\n\n".join(self.paragraphs) + "\n\n"
        ids = self.tokenizer(prose, add_special_tokens=False, verbose=False)["input_ids"]
        copies, rest = divmod(max(1, tokens), len(ids))
        # Not every tokenizer can spell its tokens as the text had them, so the cut is made in the text.
        cut = len(prose) * rest // len(ids)
        while len(self.tokenizer(prose[:cut], add_special_tokens=False, verbose=False)["input_ids"]) > rest:
            cut = cut * 98 // 100
        return (prose * copies + prose[:cut]).strip()

    def with_own(self, script: Script, own: Sequence[Prompt], longest: int | None) -> Script:
        """Return the script with those of the user's inputs that fit the model, up to the most that are sent."""
        fitting = [prompt for prompt in own if longest is None or len(prompt.ids) <= longest][:_MOST_OWN_INPUTS]
        return replace(script, own=tuple(fitting), own_left_out=len(self.source.facts.samples.own) - len(fitting))


class _EmbeddingWriter(_Writer):
    """Writes the script of an embedder. A server adds no prefix to a text, so the source gets none either."""

    def script(self) -> Script:
        folder = self.source.checkpoint.folder
        # sentence-transformers itself cuts a longer text.
        limits = (settings_of(folder).get("max_seq_length"), longest_input(folder), self.tokenizer.model_max_length)
        longest = min([*filter(None, limits), _MOST_TOKENS // 40])
        sentences = [paragraph.partition(". ")[0] for paragraph in self.paragraphs]
        short = [self._embedded(text) for text in (*texts.SENTENCES, *sentences)]
        short = [prompt for prompt in short if len(prompt.ids) <= longest]
        samples = [self._embedded(text) for text in self.tokenizer_samples()]
        script = Script(
            scored=tuple(short[:_SCORED_PROMPTS]),
            further=tuple(short[_SCORED_PROMPTS : 2 * _SCORED_PROMPTS]),
            prose=self.plain(" ".join(self.paragraphs)),
            texts=tuple(prompt for prompt in samples if len(prompt.ids) <= longest),
            at_length=tuple(self._long_texts(length) for length in _long_lengths(longest)),
        )
        own = [
            replace(self._embedded(item.label), label=item.label, origin=item.origin)
            for item in self.source.facts.samples.own[: 2 * _MOST_OWN_INPUTS]
        ]
        return self.with_own(script, own, longest)

    def _embedded(self, text: str, label: str = "") -> Prompt:
        lower_case = SentenceModules.read(self.source.checkpoint.folder).lower_case
        return replace(self.plain(text.lower() if lower_case else text, label), text=text)

    def _long_texts(self, length: int) -> LongPrompts:
        """Return texts that each open with a sentence of their own, and all end in one fact."""
        openings = texts.SENTENCES[: len(server_texts.QUESTIONS_AT_LENGTH)]
        frames = [(opening, server_texts.FACTS[0]) for opening in openings] + [(openings[0], server_texts.FACTS[1])]
        overhead = max(len(self.plain(" ".join(frame)).ids) for frame in frames)
        filler = self.filler(length - overhead - _SLACK)
        prompts = [self._embedded(f"{opening} {filler} {fact}", "a long text") for opening, fact in frames]
        return LongPrompts(tuple(prompts[:-1]), prompts[-1])


class _GenerationWriter(_Writer):
    """Writes the script of a causal language model."""

    def script(self, probe_length: int) -> Script:
        positions = self.source.facts.max_length
        reply_tokens = min(_REPLY_TOKENS, positions // 4) if positions else _REPLY_TOKENS
        longest = positions - reply_tokens if positions else None

        def fitting(prompts: Iterator[Prompt]) -> tuple[Prompt, ...]:
            return tuple(prompt for prompt in prompts if longest is None or len(prompt.ids) <= longest)

        short = fitting(prompt for prompt in self._short_prompts() if not prompt.other_ids)
        if len(short) < _SCORED_PROMPTS:
            raise GateError(
                "Too few of the prompts for a server suit the source: it has too few positions for them, or its "
                "tokenizer.json and transformers make other tokens of them."
            )
        samples = self.tokenizer_samples()
        at_length = [self._long_prompts(length) for length in _long_lengths(self._reach(probe_length, longest))]
        generation_config = read_json(self.source.checkpoint.folder / "generation_config.json") or {}
        script = Script(
            scored=short[:_SCORED_PROMPTS],
            further=short[_SCORED_PROMPTS:],
            texts=fitting(map(self.plain, samples)),
            texts_in_chats=fitting(map(self._asking, samples)) if self._has_template else (),
            chats=fitting(self._template_samples()),
            at_length=tuple(at_length),
            very_long=self._very_long(probe_length, longest),
            too_long=self._too_long(positions),
            prose=self.plain(" ".join(self.paragraphs)),
            reply_tokens=reply_tokens,
            repetition_penalty=generation_config.get("repetition_penalty") or 1.0,
            bos=self._bos,
            day=date.today() if "strftime_now" in str(self.tokenizer.chat_template) else None,
        )
        own = [
            replace(self._asking(text), label=text, origin=origin)
            for (text,), origin in read_texts(self.source.inputs).with_origins[: 2 * _MOST_OWN_INPUTS]
        ]
        return self.with_own(script, own, longest)

    @property
    def _has_template(self) -> bool:
        return bool(self.tokenizer.chat_template)

    @property
    def _bos(self) -> str:
        adds_one = self.plain("a").ids[0] == self.tokenizer.bos_token_id
        return str(self.tokenizer.bos_token) if adds_one else ""

    def _chat(
        self, label: str, messages: Sequence[Mapping[str, Any]], tools: Sequence[dict[str, Any]] = ()
    ) -> Prompt | None:
        """Return a chat as the source's template renders it, or None if the template refuses it."""
        try:
            text = self.tokenizer.apply_chat_template(
                list(messages), tools=list(tools) or None, tokenize=False, add_generation_prompt=True
            )
        except Exception:  # A template is a program, and may raise anything.
            return None
        # The template has put in the special tokens.
        prompt = self.plain(text, label, special_tokens=False)
        chat = tuple(dict(message) for message in messages)
        return replace(prompt, text=text.removeprefix(self._bos), messages=chat, tools=tuple(tools))

    def _asking(self, text: str, with_system: bool = False, label: str = "") -> Prompt:
        """Return a text as a user's message, or as it is if the source has no chat template."""
        if not self._has_template:
            return self.plain(text, label)
        label = label or f"the chat {text[:60]!r}"
        question = {"role": "user", "content": text}
        prompt = None
        if with_system:
            prompt = self._chat(label, [{"role": "system", "content": server_texts.SYSTEM}, question])
        prompt = prompt or self._chat(label, [question])
        if prompt is None:
            raise GateError("The source's chat template cannot render a user's message. Mend it, or remove it.")
        return prompt

    def _short_prompts(self) -> Iterator[Prompt]:
        if not self._has_template:
            openings = [" ".join(paragraph.split()[:_OPENING_WORDS]) for paragraph in self.paragraphs]
            yield from map(self.plain, [*openings, *server_texts.QUESTIONS][: 2 * _SCORED_PROMPTS])
            return
        # The brief questions are spread among the first, so that any few of those have replies of both kinds.
        questions = list(server_texts.QUESTIONS)
        for number, brief in enumerate(server_texts.BRIEF_QUESTIONS):
            questions.insert(3 * number + 2, brief)
        for number, question in enumerate(questions):
            yield self._asking(question, with_system=number % 2 == 1)

    def _template_samples(self) -> Iterator[Prompt]:
        if not self._has_template:
            return
        conversations = sample_conversations()
        for label in ("a question", "a system message", "several turns", "several turns after a system message"):
            if prompt := self._chat(f"a chat with {label}", conversations[label]):
                yield prompt
        without_tools = self._chat("", conversations["a question"])
        with_tools = self._chat("a chat with tools", conversations["a question"], TOOLS)
        # If the source's template ignores tools, a server can only offer them in a way of its own.
        if with_tools and without_tools and with_tools.text != without_tools.text:
            yield with_tools

    def _reach(self, probe_length: int, longest: int | None) -> int:
        """Return the length of the long prompts: probe_length, or twice a window if that is not far more."""
        assert self.source.facts.decoder
        windows = [size for size, kind in self.source.facts.decoder.boundaries if kind == "window"]
        past_windows = [2 * size for size in windows if 2 * size <= _FURTHEST_WINDOW * probe_length]
        reach = max([probe_length, *past_windows])
        return min(reach, longest or reach)

    def _long_prompts(self, length: int, questions: Sequence[str] = server_texts.QUESTIONS_AT_LENGTH) -> LongPrompts:
        """Return prompts of up to this length: a fact, then prose, then one of the questions."""
        first_fact, other_fact = server_texts.FACTS
        frames = [(first_fact, question) for question in questions] + [(other_fact, questions[0])]
        overhead = max(len(self._asking("\n\n".join(frame), with_system=True).ids) for frame in frames)
        filler = self.filler(length - overhead - _SLACK)
        prompts = []
        for fact, question in frames:
            label = f"a long prompt that ends in {question!r}"
            prompts.append(self._asking(f"{fact}\n\n{filler}\n\n{question}", with_system=True, label=label))
        return LongPrompts(tuple(prompts[:-1]), prompts[-1])

    def _very_long(self, probe_length: int, longest: int | None) -> LongPrompts | None:
        length = min(_VERY_LONG * probe_length, longest or _MOST_TOKENS, _MOST_TOKENS)
        if length <= self._reach(probe_length, longest):
            return None
        return self._long_prompts(length, server_texts.QUESTIONS_AT_LENGTH[:1])

    def _too_long(self, positions: int | None) -> Prompt | None:
        if positions is None:
            return None
        length = min(round(_TOO_LONG * positions), _MOST_TOKENS)
        return self._long_prompts(length, server_texts.QUESTIONS_AT_LENGTH[:1]).prompts[0]


def _long_lengths(reach: int) -> list[int]:
    return [length for length in (reach, round(_SHORTER * reach)) if length >= _SHORTEST_LONG_PROMPT]
