"""Reads what a tokenizer's chat templates make of the sample conversations."""

import inspect
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from exportgate.audit.settings.behaviour import Crash, SampleResults
from exportgate.audit.settings.chat_samples import TEMPLATE_OPTIONS, TOOLS, Conversation, sample_conversations

# Both sides must see the same time. A template can be given no function, so a macro stands in for `strftime_now`.
_FIXED_TIME = datetime(2025, 3, 14, 9, 26, 53)
_TIME_FILTERS = "".join(f" | replace('%{code}', '{_FIXED_TIME.strftime(f'%{code}')}')" for code in "aAbBdFHImMSTyY")
_FIXED_CLOCK = "{% macro strftime_now(format) %}{{ format" + _TIME_FILTERS + " }}{% endmacro %}\n"
# The result where a template calls raise_exception, which is a branch like any other.
_REFUSED = "(refused)"
# transformers' own tag, which only marks text, and which plain Jinja cannot parse.
_GENERATION_TAG = re.compile(r"{%-?\s*(end)?generation\s*-?%}")
# A variable that only a caller can set, such as `reasoning_effort`, is tried with each of these values.
_VARIABLE_VALUES = (True, False, "low", "high")
# The labels of the conversations that it is tried on, each with its options for `apply_chat_template`.
_VARIABLE_CONVERSATIONS: Mapping[str, Mapping[str, object]] = {
    "a question": {},
    "thoughts": {},
    "a tool's result": {"tools": TOOLS},
}


def chat_behaviour(tokenizer: Any, source_tokenizer: Any) -> SampleResults:
    """Return the text that the tokenizer renders for each sample conversation, with each of the source's templates."""
    templates = _templates(tokenizer)
    settings = {}
    for name, text in templates.items():
        settings["chat_template" if name == "default" else f"chat_template {name!r}"] = text
    source_templates = _templates(source_tokenizer)
    if not source_templates:
        return SampleResults({"having a template": True} if templates else {}, settings)

    conversations = sample_conversations()
    # With no name, transformers chooses the template, and takes `tool_use` where there are tools.
    results = _render_conversations(tokenizer, None, conversations)
    for name in sorted(source_templates.keys() - {"default"}):
        results |= _render_conversations(tokenizer, name, conversations)
    if not any(_can_render(source_tokenizer, messages) for messages in conversations.values()):
        # The source's template wants messages of a form of its own, so its text is all that can be compared.
        results |= settings
    results |= _render_with_variables(tokenizer, source_tokenizer, conversations)
    return SampleResults(results, settings)


def _render_conversations(
    tokenizer: Any, template_name: str | None, conversations: Mapping[str, Conversation]
) -> dict[str, object]:
    """Return one template's text for each conversation, under each option, with and without a generation prompt."""
    origin = f", from {template_name!r}" if template_name else ""
    results = {}
    for label, messages in conversations.items():
        for option_label, options in TEMPLATE_OPTIONS.items():
            name = f"the text for {label}{option_label}"
            results[f"{name}{origin}"] = _render(tokenizer, messages, options, template_name)
            results[f"{name}, with no generation prompt{origin}"] = _render(
                tokenizer, messages, options, template_name, generation_prompt=False
            )
    return results


def _render_with_variables(
    tokenizer: Any, source_tokenizer: Any, conversations: Mapping[str, Conversation]
) -> dict[str, object]:
    """Return the text for a few conversations with each value of each variable that either side's templates read."""
    source_variables = _caller_variables(source_tokenizer)
    results = {}
    for variable in sorted(source_variables | _caller_variables(tokenizer)):
        for label, options in _VARIABLE_CONVERSATIONS.items():
            text_without = _render(tokenizer, conversations[label], options)
            for value in _VARIABLE_VALUES:
                text = _render(tokenizer, conversations[label], {**options, variable: value})
                # The source has no result for a variable that it does not read. That counts only if it has an effect.
                if variable in source_variables or text != text_without:
                    results[f"the text for {label} with {variable}={value!r}"] = text
    return results


def _templates(tokenizer: Any) -> dict[str, str]:
    """Return the tokenizer's templates by name. A lone template is named "default"."""
    if isinstance(tokenizer.chat_template, dict):
        return dict(tokenizer.chat_template)
    if tokenizer.chat_template:
        return {"default": tokenizer.chat_template}
    return {}


def _caller_variables(tokenizer: Any) -> set[str]:
    """Return the variables that the templates read and that only a caller can set, such as `reasoning_effort`."""
    import jinja2.meta

    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    variables = set[str]()
    for template in _templates(tokenizer).values():
        try:
            tree = environment.parse(_GENERATION_TAG.sub("", template))
            variables |= jinja2.meta.find_undeclared_variables(tree)
        except jinja2.TemplateError:
            # Such a template renders nothing either, and that is compared.
            continue
    given_by_transformers = {"messages", "raise_exception", "strftime_now"}
    given_by_transformers.update(inspect.signature(tokenizer.apply_chat_template).parameters)
    given_by_transformers.update(tokenizer.SPECIAL_TOKENS_ATTRIBUTES)
    return variables - given_by_transformers


def _can_render(tokenizer: Any, messages: Conversation) -> bool:
    text = _render(tokenizer, messages, {})
    return isinstance(text, str) and text != _REFUSED


def _render(
    tokenizer: Any,
    messages: Conversation,
    options: Mapping[str, object],
    template_name: str | None = None,
    generation_prompt: bool = True,
) -> object:
    """Return the text of a conversation, or `_REFUSED` if the template refuses it, or a `Crash`."""
    if template_name and template_name not in _templates(tokenizer):
        return Crash(f"there is no template {template_name!r}")
    try:
        template = _FIXED_CLOCK + tokenizer.get_chat_template(template_name, options.get("tools"))
        return tokenizer.apply_chat_template(
            list(messages), chat_template=template, tokenize=False, add_generation_prompt=generation_prompt, **options
        )
    except Exception as error:
        # raise_exception raises this very class. Its subclasses are faults in the template.
        if type(error).__name__ == "TemplateError":
            return _REFUSED
        return Crash.of(error)
