"""The conversations, tools and options that reach each branch of a chat template."""

from collections.abc import Mapping, Sequence

from exportgate.samples import texts

Conversation = Sequence[Mapping[str, object]]

_TOOL_PARAMETERS = {
    "type": "object",
    "properties": {
        "pier": {"type": "string", "description": "Where it leaves from, such as Île Nord", "enum": ["north", "south"]},
        "days": {"type": "array", "description": "Days of the month", "items": {"type": "integer"}},
    },
    "required": ["pier"],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": f"Look up the {name}.", "parameters": _TOOL_PARAMETERS},
    }
    for name in ("timetable", "fares")
]
# The arguments of `apply_chat_template` that each conversation is rendered with, by the words that a message adds.
TEMPLATE_OPTIONS: Mapping[str, Mapping[str, object]] = {
    "": {},
    " with tools": {"tools": TOOLS},
    " with documents": {"documents": [{"title": "Winter", "text": "One boat a day."}]},
    " with enable_thinking=True": {"enable_thinking": True},
    " with enable_thinking=False": {"enable_thinking": False},
}
# Mistral's templates take only ids of nine characters.
_FIRST_CALL_ID = "call00000"
_SECOND_CALL_ID = "call00001"


def sample_conversations() -> dict[str, Conversation]:
    """Return the conversations, by labels that read well in a sentence."""
    return _plain_conversations() | _tool_conversations() | _thinking_conversations()


def _plain_conversations() -> dict[str, Conversation]:
    system, question, answer, follow_up = texts.CONVERSATION
    two_parts = [{"type": "text", "text": "Hi."}] * 2
    return {
        "a question": [question],
        "a system message": [system, question],
        "a reply": [question, answer],
        "several turns": [question, answer, follow_up, answer, question],
        "several turns after a system message": [system, question, answer, follow_up],
        "a late system message": [question, answer, system, follow_up],
        "a developer's message": [{**system, "role": "developer"}, question],
        "two questions in a row": [question, follow_up],
        "spaces around messages": [{**each, "content": f" \n{each['content']}\n\n "} for each in texts.CONVERSATION],
        "empty messages": [{**each, "content": ""} for each in texts.CONVERSATION],
        "content in parts": [{**each, "content": two_parts} for each in texts.CONVERSATION],
        "an image": [{**question, "content": [{"type": "image"}, {"type": "text", "text": "Which boat?"}]}],
    }


def _tool_conversations() -> dict[str, Conversation]:
    system, question, answer, follow_up = texts.CONVERSATION
    arguments = {"pier": "north", "days": [1, 2]}
    first_call = _tool_call(_FIRST_CALL_ID, "timetable", arguments)
    second_call = _tool_call(_SECOND_CALL_ID, "fares", arguments)
    first_result = {"role": "tool", "tool_call_id": _FIRST_CALL_ID, "name": "timetable", "content": "09:00"}
    second_result = {"role": "tool", "tool_call_id": _SECOND_CALL_ID, "name": "fares", "content": '{"adult": 4}'}
    calling = {"role": "assistant", "content": "", "tool_calls": [first_call]}
    calling_with_text = {**calling, "tool_calls": [_tool_call(_FIRST_CALL_ID, "timetable", '{"pier": "north"}')]}
    calling_both = {**answer, "tool_calls": [first_call, second_call]}
    return {
        "a tool call": [question, calling],
        "a tool call with arguments as text": [question, calling_with_text],
        "a tool's result": [system, question, calling, first_result],
        "a result with no call": [question, answer, first_result],
        "two tool calls": [question, calling_both, first_result, second_result, answer, follow_up],
    }


def _tool_call(call_id: str, name: str, arguments: object) -> dict[str, object]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _thinking_conversations() -> dict[str, Conversation]:
    system, question, answer, follow_up = texts.CONVERSATION
    with_fields = {**answer, "reasoning_content": "It is summer.", "thinking": "It is summer."}
    with_tags = {**answer, "content": "<think>\nIt is summer.\n</think>\n\nAt nine."}
    conversations: dict[str, Conversation] = {
        "thoughts": [question, with_fields, follow_up, with_fields],
        "thoughts in tags": [question, with_tags, follow_up, with_tags],
    }
    for switch in ("/think", "/no_think"):
        content = f"Be brief. {switch}"
        conversations[f"{switch} in messages"] = [{**system, "content": content}, {**question, "content": content}]
    return conversations
