"""What a tokenizer's chat templates make of conversations that reach each of their branches."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

from exportgate.audit.settings.behaviour import Outputs, Refusal
from exportgate.core.errors import summarise
from exportgate.samples import texts

Message = Mapping[str, object]

# Both sides are asked at the same moment. A template can be given no function, so a macro stands in for the clock.
_NOW = datetime(2025, 3, 14, 9, 26, 53)
_FIELDS = "".join(f" | replace('%{code}', '{_NOW.strftime(f'%{code}')}')" for code in "aAbBdFHImMSTyY")
_CLOCK = "{% macro strftime_now(format) %}{{ format" + _FIELDS + " }}{% endmacro %}\n"
_PARAMETERS = {
    "type": "object",
    "properties": {
        "pier": {"type": "string", "description": "Where it leaves from, such as Île Nord", "enum": ["north", "south"]},
        "days": {"type": "array", "description": "Days of the month", "items": {"type": "integer"}},
    },
    "required": ["pier"],
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"Look up the {name}.", "parameters": _PARAMETERS}}
    for name in ("timetable", "fares")
]
_EXTRAS: Mapping[str, Mapping[str, object]] = {
    "": {},
    " with tools": {"tools": _TOOLS},
    " with documents": {"documents": [{"title": "Winter", "text": "One boat a day."}]},
    " with enable_thinking=True": {"enable_thinking": True},
    " with enable_thinking=False": {"enable_thinking": False},
}
_REFUSED = "(refused)"
# Tried for every other variable that a template reads.
_VALUES = (True, False, "low", "high")


def chat_behaviour(tokenizer: Any, source: Any) -> Outputs:
    templates, originals = _templates(tokenizer), _templates(source)
    settings = {"chat_template" + f" {name!r}" * (name != "default"): text for name, text in templates.items()}
    if not originals:
        return Outputs({"having a template": True} if templates else {}, settings)
    conversations, results = dict(_conversations()), dict[str, object]()
    # With no name, transformers chooses the template, and takes `tool_use` where there are tools.
    for name in (None, *sorted(originals.keys() - {"default"})):
        for label, messages in conversations.items():
            for extra, options in _EXTRAS.items():
                for prompt in (True, False):
                    key = f"the text for {label}{extra}" + ", with no generation prompt" * (not prompt)
                    results[key + f", from {name!r}" * bool(name)] = _render(tokenizer, name, messages, prompt, options)
    if not any(_answers(source, messages) for messages in conversations.values()):
        # The source's wants messages of a form of its own, so its text is all that can be compared.
        results |= settings
    known = _variables(source)
    for variable in sorted(known | _variables(tokenizer)):
        for label, options in (("a question", {}), ("thoughts", {}), ("a tool's result", {"tools": _TOOLS})):
            plain = _render(tokenizer, None, conversations[label], True, options)
            for value in _VALUES:
                text = _render(tokenizer, None, conversations[label], True, {**options, variable: value})
                # The source is not asked about a variable that it does not read, where it has no effect.
                if variable in known or text != plain:
                    results[f"the text for {label} with {variable}={value!r}"] = text
    return Outputs(results, settings)


def _conversations() -> Iterator[tuple[str, Sequence[Message]]]:
    system, question, answer, again = texts.CONVERSATION
    arguments = {"pier": "north", "days": [1, 2]}
    # Mistral's templates take only ids of nine characters.
    calls = [
        {"id": f"call0000{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, name in enumerate(("timetable", "fares"))
    ]
    results = [
        {"role": "tool", "tool_call_id": f"call0000{index}", "name": name, "content": content}
        for index, (name, content) in enumerate((("timetable", "09:00"), ("fares", '{"adult": 4}')))
    ]
    call = {"role": "assistant", "content": "", "tool_calls": calls[:1]}
    spelt = {**call, "tool_calls": [{**calls[0], "function": {"name": "timetable", "arguments": '{"pier": "north"}'}}]}
    thought = {**answer, "reasoning_content": "It is summer.", "thinking": "It is summer."}
    tagged = {**answer, "content": "<think>\nIt is summer.\n</think>\n\nAt nine."}
    yield "a question", [question]
    yield "a system message", [system, question]
    yield "a reply", [question, answer]
    yield "several turns", [question, answer, again, answer, question]
    yield "several turns after a system message", [system, question, answer, again]
    yield "a late system message", [question, answer, system, again]
    yield "a developer's message", [{**system, "role": "developer"}, question]
    yield "two questions in a row", [question, again]
    yield "spaces around messages", [{**each, "content": f" \n{each['content']}\n\n "} for each in texts.CONVERSATION]
    yield "empty messages", [{**each, "content": ""} for each in texts.CONVERSATION]
    yield (
        "content in parts",
        [{**each, "content": [{"type": "text", "text": "Hi."}] * 2} for each in texts.CONVERSATION],
    )
    yield "an image", [{**question, "content": [{"type": "image"}, {"type": "text", "text": "Which boat?"}]}]
    yield "a tool call", [question, call]
    yield "a tool call with arguments as text", [question, spelt]
    yield "a tool's result", [system, question, call, results[0]]
    yield "a result with no call", [question, answer, results[0]]
    yield "two tool calls", [question, {**answer, "tool_calls": calls}, *results, answer, again]
    yield "thoughts", [question, thought, again, thought]
    yield "thoughts in tags", [question, tagged, again, tagged]
    for switch in ("/think", "/no_think"):
        yield f"{switch} in messages", [{**each, "content": f"Be brief. {switch}"} for each in (system, question)]


def _answers(tokenizer: Any, messages: Sequence[Message]) -> bool:
    return isinstance(text := _render(tokenizer, None, messages, True, {}), str) and text != _REFUSED


def _templates(tokenizer: Any) -> dict[str, str]:
    found = tokenizer.chat_template
    return dict(found) if isinstance(found, dict) else {"default": found} if found else {}


def _variables(tokenizer: Any) -> set[str]:
    """What a caller may set, beside the messages and the tools."""
    import jinja2.meta

    names, parser = set[str](), jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    for template in _templates(tokenizer).values():
        try:
            # The generation tag is transformers' own, and only marks text.
            tree = parser.parse(re.sub(r"{%-?\s*(end)?generation\s*-?%}", "", template))
            names |= jinja2.meta.find_undeclared_variables(tree)
        except jinja2.TemplateError:
            # Then it renders nothing either, which is compared.
            continue
    given = {*inspect.signature(tokenizer.apply_chat_template).parameters, *tokenizer.SPECIAL_TOKENS_ATTRIBUTES}
    return names - given - {"messages", "raise_exception", "strftime_now"}


def _render(
    tokenizer: Any, name: str | None, messages: Sequence[Message], prompt: bool, options: Mapping[str, object]
) -> object:
    if name and name not in _templates(tokenizer):
        return Refusal(f"there is no template {name!r}")
    try:
        template = _CLOCK + tokenizer.get_chat_template(name, options.get("tools"))
        fixed = {"chat_template": template, "tokenize": False, "add_generation_prompt": prompt}
        return tokenizer.apply_chat_template(list(messages), **fixed, **options)
    except Exception as error:
        # A template's own raise_exception is a branch like any other.
        return _REFUSED if type(error).__name__ == "TemplateError" else Refusal(summarise(error, 80))
