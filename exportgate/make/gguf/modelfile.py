"""Writes the Modelfile with which Ollama serves a GGUF file in the source's own chat format.

Ollama has templates in Go's language, and left alone it picks one of its own that resembles the file's. So the source's
template is rendered once, and the text that it puts between the messages is written out as a Go template.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from exportgate.make.gguf import FILE

MODELFILE = "Modelfile"

_WITH_SYSTEM = ("system", "user", "assistant", "user")
# The roles of the conversations on which the result must be the source's.
_TRIALS = (("user",), ("system", "user"), ("user", "assistant", "user"), (*_WITH_SYSTEM, "assistant", "user"))


@dataclass(frozen=True)
class ChatFormat:
    """The text that a chat template puts before each message, and after the last."""

    before_system: str
    # Before a user's message: where it is the first of all, after a system message, and after a reply.
    before_first_question: str
    after_system: str
    after_reply: str
    before_reply: str
    # After the last question, which has the model begin its reply.
    generation_prompt: str

    def render(self, roles: Sequence[str]) -> str:
        """Return the text of a sample conversation, as the Go template makes it."""
        before_question = {"": self.before_first_question, "system": self.after_system, "assistant": self.after_reply}
        text = ""
        for number, (previous, role) in enumerate(zip(("", *roles), roles, strict=False)):
            before = {"system": self.before_system, "assistant": self.before_reply}.get(role)
            text += (before_question[previous] if before is None else before) + _sample_message(number)
        return text + self.generation_prompt

    def go_template(self) -> str:
        """Return the same as a template for Ollama."""
        return "\n".join(
            [
                '{{- $previous := "" }}',
                "{{- range .Messages }}",
                '{{- if eq .Role "system" }}' + _literal(self.before_system),
                '{{- else if eq .Role "assistant" }}' + _literal(self.before_reply),
                '{{- else if eq $previous "" }}' + _literal(self.before_first_question),
                '{{- else if eq $previous "system" }}' + _literal(self.after_system),
                "{{- else }}" + _literal(self.after_reply),
                "{{- end }}{{ .Content }}{{ $previous = .Role }}",
                "{{- end }}" + _literal(self.generation_prompt),
            ]
        )


def modelfile(tokenizer: Any, generates: bool, repetition_penalty: float = 1.0) -> str | None:
    """Return the Modelfile's text, or None if the source's chat template does more than a ChatFormat can."""
    first_line = f"FROM ./{FILE}\n"
    if not generates:
        return first_line
    # Ollama's own default is 1.1, which changes even a greedy reply.
    beginning = f"{first_line}PARAMETER repeat_penalty {repetition_penalty}\n"
    if tokenizer is None or not tokenizer.chat_template:
        return beginning + "TEMPLATE {{ .Prompt }}\n"
    chat_format = read_chat_format(tokenizer)
    if chat_format is None:
        return None
    return f'{beginning}TEMPLATE """{chat_format.go_template()}"""\n'


def read_chat_format(tokenizer: Any) -> ChatFormat | None:
    """Return the format of the tokenizer's template, or None if that does not give its text for every trial."""
    if "strftime_now" in str(tokenizer.chat_template):
        # The day of the export would be written in.
        return None
    try:
        before_system, after_system, before_reply, after_reply, _ = _between_messages(tokenizer, _WITH_SYSTEM)
        before_first_question, generation_prompt = _between_messages(tokenizer, ["user"])
        found = ChatFormat(
            before_system, before_first_question, after_system, after_reply, before_reply, generation_prompt
        )
        is_right = all(found.render(roles) == _render(tokenizer, roles) for roles in _TRIALS)
    except Exception:
        # A template is a program, and may raise anything.
        return None
    return found if is_right else None


def _between_messages(tokenizer: Any, roles: Sequence[str]) -> list[str]:
    """Return the template's text before each message of a sample conversation, and after the last."""
    rest = _render(tokenizer, roles)
    pieces = []
    for number in range(len(roles)):
        before, rest = rest.split(_sample_message(number))
        pieces.append(before)
    return [*pieces, rest]


def _render(tokenizer: Any, roles: Sequence[str]) -> str:
    """Return the source's text for a sample conversation, without a BOS that the engine adds by itself."""
    messages = [{"role": role, "content": _sample_message(number)} for number, role in enumerate(roles)]
    text: str = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    adds_bos = tokenizer("")["input_ids"][:1] == [tokenizer.bos_token_id]
    return text.removeprefix(tokenizer.bos_token) if adds_bos else text


def _sample_message(number: int) -> str:
    return f"Sample message {number}."


def _literal(text: str) -> str:
    """Return a text as a string in a Go template, in which its braces, quotes and spaces mean nothing."""
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}"
