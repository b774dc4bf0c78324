"""Whether a server reads the whole of a long prompt. It may refuse one, and must not cut one in silence."""

import numpy as np

from exportgate.core.errors import NotApplicable
from exportgate.judge.endpoint.asking import usual_route, was_cut
from exportgate.judge.evidence import Evidence
from exportgate.models.http.replies import Completion, Embeddings, Refusal
from exportgate.plan.answers import Answers
from exportgate.plan.server_requests import Complete, Embed
from exportgate.plan.setup import EndpointSetup
from exportgate.probes.script import Prompt

# Log-probabilities that are all this near are those of the same prompt.
_SAME_LOGPROB = 1e-4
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
            if prompt is not script.too_long:
                evidence.details["note"] = f"it refuses {len(prompt.ids):,} tokens (HTTP {result.status})"
            # It would refuse the longer ones too.
            break
        evidence.merge(_of_answered(setup, answers, prompt, variant, result))
        if evidence.problems:
            break
        evidence.record(longest_answered=len(prompt.ids))
    evidence.not_checked = evidence.not_checked[:1]
    return evidence


def _send(setup: EndpointSetup, answers: Answers, prompt: Prompt, repeat: int = 0) -> Completion | Embeddings | Refusal:
    if setup.script.embeds:
        return answers.get(Embed((prompt.text,)))
    route = usual_route(setup)
    return answers.get(Complete(prompt.query(route.is_chat), _REPLY_TOKENS, route.top_logprobs, repeat=repeat))


def _of_answered(
    setup: EndpointSetup, answers: Answers, prompt: Prompt, variant: Prompt | None, result: Completion | Embeddings
) -> Evidence:
    """Return the evidence of a prompt that was answered. Its `variant` has another fact at the end that gets cut."""
    length, counted = len(prompt.ids), result.prompt_tokens
    opening = f"Truncation: it answers a prompt of {length:,} tokens with no error"
    if was_cut(prompt, counted):
        return Evidence(1, [f"{opening}, and reads only {counted:,} of them. {_CURE}"])
    if variant and _would_show_a_change(setup, result, length):
        of_variant = _send(setup, answers, variant)
        # To a server that cuts, the variant is the same prompt again, which it may answer from its cache.
        if _is_the_same(of_variant, result) or _is_the_same(of_variant, _send(setup, answers, prompt, repeat=1)):
            part = "last" if setup.script.embeds else "first"
            return Evidence(1, [f"{opening}, and just the same when the prompt's {part} sentence changes. {_CURE}"])
        return Evidence(1)
    if counted is None:
        return Evidence(not_checked=[f"whether it cuts a prompt of {length:,} tokens, since it does not count tokens"])
    return Evidence(
        1, not_checked=[f"whether it reads all {length:,} tokens of a prompt, beyond its own count of them"]
    )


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


def _is_the_same(one: Completion | Embeddings | Refusal, other: Completion | Embeddings | Refusal) -> bool:
    if isinstance(one, Embeddings) and isinstance(other, Embeddings):
        return np.array_equal(one.vectors, other.vectors)
    if isinstance(one, Completion) and isinstance(other, Completion):
        first, second = ([shown.logprob for step in reply.steps for shown in step.top] for reply in (one, other))
        return len(first) == len(second) and np.allclose(first, second, rtol=0, atol=_SAME_LOGPROB)
    return False
