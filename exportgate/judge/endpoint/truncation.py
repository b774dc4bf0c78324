"""Whether a server reads the whole of a long prompt. It may refuse one, and must not cut one in silence."""

import numpy as np

from exportgate.core.errors import NotApplicable
from exportgate.judge.endpoint.asking import usual_route
from exportgate.judge.evidence import Evidence
from exportgate.models.http.replies import Completion, Embeddings, Refusal
from exportgate.plan.answers import Answers
from exportgate.plan.server_requests import Complete, Embed
from exportgate.plan.setup import EndpointSetup
from exportgate.probes.script import Prompt

# A template or a tokenizer of its own makes a count differ by up to this share and so many tokens. That is no cut.
_SHARE_OF_ROOM = 0.03
_TOKENS_OF_ROOM = 40
# A few tokens show whether two prompts get the same answer, and take little time after a long one.
_REPLY_TOKENS = 4
# Each layer carries a fact one window further. After more layers than this, it may have faded.
_MOST_HOPS = 4
_CURE = "Give it a longer context, or have it refuse what does not fit."


def reads_whole_prompt(setup: EndpointSetup, answers: Answers) -> Evidence:
    """Each long prompt is refused, or else counted whole, and a fact at its far end changes the answer."""
    script = setup.script
    longs = [*script.at_length[:1], *filter(None, [script.very_long])]
    pairs: list[tuple[Prompt, Prompt | None]] = [(long.prompts[0], long.variant) for long in longs]
    if script.too_long:
        pairs.append((script.too_long, None))
    if not pairs:
        raise NotApplicable("the source takes only short prompts")

    evidence = Evidence()
    for prompt, variant in pairs:
        result = _send(setup, answers, prompt)
        if isinstance(result, Refusal):
            evidence.compared += 1
            evidence.record(shortest_refused=len(prompt.ids))
            # It would refuse the longer ones too.
            break
        evidence.merge(_of_answered(setup, answers, prompt, variant, result))
        if evidence.problems:
            break
        evidence.record(longest_answered=len(prompt.ids))
    evidence.not_checked = evidence.not_checked[:1]
    return evidence


def _send(setup: EndpointSetup, answers: Answers, prompt: Prompt) -> Completion | Embeddings | Refusal:
    if setup.script.embeds:
        return answers.get(Embed((prompt.text,)))
    route = usual_route(setup)
    return answers.get(Complete(prompt.query(route.is_chat), _REPLY_TOKENS, route.top_logprobs))


def _of_answered(
    setup: EndpointSetup, answers: Answers, prompt: Prompt, variant: Prompt | None, result: Completion | Embeddings
) -> Evidence:
    """Return the evidence of a prompt that was answered. Its `variant` has another fact at the end that gets cut."""
    length, counted = len(prompt.ids), result.prompt_tokens
    opening = f"Truncation: it answers a prompt of {length:,} tokens with no error"
    if counted is not None and counted < (1 - _SHARE_OF_ROOM) * length - _TOKENS_OF_ROOM:
        return Evidence(1, [f"{opening}, and reads only {counted:,} of them. {_CURE}"])

    evidence = Evidence(compared=int(counted is not None))
    if variant and _would_show_a_change(setup, result, length):
        evidence.compared += 1
        if _is_the_same(result, _send(setup, answers, variant)):
            part = "last" if setup.script.embeds else "first"
            evidence.problems.append(f"{opening}, and exactly alike when the prompt's {part} sentence changes. {_CURE}")
    if not evidence.compared:
        evidence.not_checked.append(f"whether it cuts a prompt of {length:,} tokens, since it does not count tokens")
    return evidence


def _would_show_a_change(setup: EndpointSetup, result: Completion | Embeddings, length: int) -> bool:
    """Return whether another sentence at the far end of a prompt must change what the server shows."""
    if isinstance(result, Embeddings):
        return True
    decoder = setup.source.facts.decoder
    assert decoder
    # A model with windows or recurrent state may rightly have forgotten it, and a text alone often stays the same.
    hops = min(decoder.layers, _MOST_HOPS)
    may_forget = decoder.replaces_state or any(
        kind == "window" and hops * size < length for size, kind in decoder.boundaries
    )
    return bool(result.steps) and not may_forget


def _is_the_same(one: Completion | Embeddings, other: Completion | Embeddings | Refusal) -> bool:
    if isinstance(one, Embeddings):
        return isinstance(other, Embeddings) and np.array_equal(one.vectors, other.vectors)
    return isinstance(other, Completion) and one.steps == other.steps
