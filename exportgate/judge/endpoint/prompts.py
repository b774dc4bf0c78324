"""Whether a server makes the source's tokens of a text, and the source's prompt of a chat."""

from collections import Counter
from collections.abc import Mapping, Sequence

from exportgate.core.errors import NotApplicable, NotChecked
from exportgate.judge.endpoint.asking import accepted, answered, request_for, was_cut
from exportgate.judge.endpoint.loss import against_the_usual, loss_on
from exportgate.judge.endpoint.verdicts import of_comparison
from exportgate.judge.evidence import Evidence
from exportgate.models.clients.base import common_prefix_length
from exportgate.models.http.replies import Refusal, Route
from exportgate.plan.answers import Answers
from exportgate.plan.server_requests import Complete, Embed, ShowPrompt, ShowTokens
from exportgate.plan.setup import EndpointSetup
from exportgate.probes.script import Prompt

_NO_COUNTS = "since it neither counts a prompt's tokens nor shows them"
_QUOTED_CHARACTERS = 60
_QUOTED_IDS = 6
_NO_SUCH_PAGE = (404, 405)
_CHATS_SENT_AS_TEXT = 12


def same_tokens(setup: EndpointSetup, answers: Answers) -> Evidence:
    """Its tokenizer makes the source's ids, or where it does not show those, as many."""
    script, offers = setup.script, setup.offers
    evidence = _of_shown_ids(setup, answers)
    if evidence.problems:
        return evidence
    if script.embeds:
        texts = [*script.texts, *script.own]
        results = answers.get_all(Embed((prompt.text,)) for prompt in texts)
        counts = [accepted(result, prompt).prompt_tokens for result, prompt in zip(results, texts, strict=True)]
        evidence.merge(
            _of_counts(_extra_tokens(dict(zip(texts, counts, strict=True))), route=None, is_chat_model=False)
        )
    if offers.raw:
        own = () if script.chats else script.own
        extra = _counted_on(setup, answers, offers.raw, script.texts, own)
        evidence.merge(_of_counts(extra, offers.raw, is_chat_model=bool(offers.chat)))
    if offers.chat:
        extra = _counted_on(setup, answers, offers.chat, script.texts_in_chats, script.own)
        # What it adds to every chat is its template's doing.
        evidence.merge(Evidence.of_problems(len(extra), _uneven_counts(extra)))
    if not evidence.compared:
        raise NotChecked(f"its tokenizer, {_NO_COUNTS}")
    evidence.problems = evidence.problems[:1]
    return evidence


def same_template(setup: EndpointSetup, answers: Answers) -> Evidence:
    """It renders a chat as the source's template does: with and without a system message, in turns, with tools."""
    script, route = setup.script, setup.offers.chat
    if not script.chats:
        raise NotApplicable("the source has no chat template")
    if route is None:
        refusal = setup.offers.chat_refusal
        if refusal and refusal.status not in _NO_SUCH_PAGE:
            return Evidence(
                1, [f"Template: it refuses every chat, with {refusal}. Give it the source's chat template."]
            )
        raise NotChecked("its chat template, since it has no /chat/completions")
    if script.is_out_of_date:
        raise NotChecked("its chat template, which has the date in it, since the recording is of another day")
    evidence = Evidence()
    for chat in script.chats:
        evidence.merge(_of_chat(setup, answers, route, chat))
    if evidence.problems:
        first, *others = evidence.problems
        evidence.problems = [
            first + (f" It also changes {len(others)} more of our {len(script.chats)} chats." if others else "")
        ]
        return evidence
    if answers.get(ShowPrompt(script.chats[0].query(as_chat=True))) is None:
        evidence.merge(_against_rendered_text(setup, answers, route))
    if not evidence.compared:
        raise NotChecked(f"its chat template, {_NO_COUNTS}")
    return evidence


def _of_shown_ids(setup: EndpointSetup, answers: Answers) -> Evidence:
    """Return the evidence of /tokenize, if the server has that."""
    texts = setup.script.texts
    if not texts or answers.get(ShowTokens(texts[0].text)) is None:
        return Evidence()
    for prompt, shown in zip(texts, answers.get_all(ShowTokens(prompt.text) for prompt in texts), strict=True):
        if shown is not None and tuple(shown) not in (prompt.ids, prompt.other_ids):
            same = common_prefix_length(shown, prompt.ids)
            served, source = shown[same : same + _QUOTED_IDS], list(prompt.ids[same : same + _QUOTED_IDS])
            problem = (
                f"Tokenizer: from token {same + 1} of {prompt.name}, it has the ids {served}, and the source {source}."
            )
            return Evidence(len(texts), [problem])
    return Evidence(len(texts))


def _counted_on(
    setup: EndpointSetup, answers: Answers, route: Route, samples: Sequence[Prompt], own: Sequence[Prompt]
) -> dict[Prompt, int]:
    """Return how many more tokens than the source the server counts in each sample, and each of the user's inputs."""
    results = answers.get_all(Complete(prompt.query(route.is_chat), 1) for prompt in samples)
    replies = [accepted(result, prompt) for result, prompt in zip(results, samples, strict=True)]
    counts = {prompt: reply.prompt_tokens for prompt, reply in zip(samples, replies, strict=True)}
    # The score asks for these whole replies too, and reports those that are refused or cut.
    for prompt, reply in answered(setup, answers, route, own).items():
        if not was_cut(prompt, reply.prompt_tokens):
            counts[prompt] = reply.prompt_tokens
    return _extra_tokens(counts)


def _extra_tokens(counts: Mapping[Prompt, int | None]) -> dict[Prompt, int]:
    """Return how many more tokens than the source a server has counted, for each prompt that it has counted."""
    counted = {prompt: count for prompt, count in counts.items() if count is not None}
    extra = {prompt: count - len(prompt.ids) for prompt, count in counted.items()}
    usual = _commonest([tokens for prompt, tokens in extra.items() if not prompt.other_ids] or [0])
    for prompt, count in counted.items():
        # Where the source has two ways to tokenize a text, the server may take either.
        if prompt.other_ids and count - len(prompt.other_ids) == usual:
            extra[prompt] = usual
    return extra


def _of_counts(extra: dict[Prompt, int], route: Route | None, is_chat_model: bool) -> Evidence:
    """Return the evidence of the counts of plain texts, to which a server should add nothing."""
    if problems := _uneven_counts(extra):
        return Evidence.of_problems(len(extra), problems)
    added = _commonest(list(extra.values()) or [0])
    if not added:
        return Evidence(len(extra))
    if added > 2 and route and is_chat_model:
        return Evidence(len(extra), not_checked=[f"{route}, where it wraps each text in a chat template"])
    if added > 2 and route:
        problem = f"Template: it adds {added} tokens to each text on {route}, and the source has no chat template."
        return Evidence(len(extra), [problem])
    cure = "Look for a BOS or EOS token that only one of the two adds."
    return Evidence(
        len(extra), [f"Tokenizer: it counts {_more_or_fewer(added)} in each text than the source does. {cure}"]
    )


def _uneven_counts(extra: dict[Prompt, int]) -> list[str]:
    """Return a problem for each prompt whose count is off by another number than most are."""
    usual = _commonest(list(extra.values()) or [0])
    problems = []
    for prompt, tokens in extra.items():
        text = prompt.messages[-1]["content"] if prompt.messages else prompt.text
        # Whitespace at its ends may have joined that of a template which the server has put around it.
        may_have_joined = usual != 0 and text != text.strip()
        if tokens != usual and not may_have_joined:
            problems.append(
                f"Tokenizer: it makes {_more_or_fewer(tokens - usual)} of {prompt.name} than the source does."
            )
    return problems


def _of_chat(setup: EndpointSetup, answers: Answers, route: Route, chat: Prompt) -> Evidence:
    """Return the evidence of one chat's rendered text, if the server shows that, and of its count."""
    query = chat.query(as_chat=True)
    reply, rendered = answers.get(request_for(setup, route, chat)), answers.get(ShowPrompt(query))
    if isinstance(reply, Refusal) and chat.tools:
        # vLLM takes tools only if it is started for them.
        return Evidence(not_checked=[f"a chat with tools, which it refuses with HTTP {reply.status}"])
    if isinstance(reply, Refusal):
        return Evidence(1, [f"Template: it refuses {chat.name}, which the source's template renders: {reply}."])
    if rendered is not None and rendered.removeprefix(setup.script.bos) != chat.text:
        return Evidence(1, [_other_text(chat, rendered.removeprefix(setup.script.bos))])
    if reply.prompt_tokens is None:
        return Evidence(int(rendered is not None))

    extra = chat.extra_tokens(reply.prompt_tokens)
    if not extra:
        return Evidence(1)
    counts = f"it counts {reply.prompt_tokens} prompt tokens in {chat.name}, and the source has {len(chat.ids)}"
    if abs(extra) == 1:
        return Evidence(1, [f"Template: {counts}. Look for a BOS token that is added twice, or not at all."])
    if rendered is not None:
        return Evidence(1, [f"Tokenizer: {counts}, though the two render it alike. Compare their special tokens."])
    return Evidence(1, [f"Template: {counts}. It has a chat template of its own. Give it the source's."])


def _other_text(chat: Prompt, rendered: str) -> str:
    same = common_prefix_length(rendered, chat.text)
    served, source = (text[same : same + _QUOTED_CHARACTERS] for text in (rendered, chat.text))
    return f"Template: from character {same + 1} of {chat.name}, it renders {served!r}, and the source {source!r}."


def _against_rendered_text(setup: EndpointSetup, answers: Answers, route: Route) -> Evidence:
    """Hold the answers to chats against those to the source's rendering of them. Counts cannot tell all changes."""
    raw = setup.offers.raw
    rendered = loss_on(setup, answers, raw, setup.script.scored[:_CHATS_SENT_AS_TEXT]) if raw else None
    chatted = loss_on(setup, answers, route, setup.script.scored) if rendered else None
    if rendered is None or chatted is None:
        return Evidence()
    measure = against_the_usual(chatted, rendered, "on the same chats as the source renders them")
    return of_comparison(measure, len(chatted.choices), "Template: on chats", "Give it the source's chat template.")


def _commonest(numbers: Sequence[int]) -> int:
    """Return the number that occurs most often. Of several, it is the nearest to 0."""
    counts = Counter(numbers)
    return max(counts, key=lambda number: (counts[number], -abs(number)))


def _more_or_fewer(tokens: int) -> str:
    count = abs(tokens)
    direction = "more" if tokens > 0 else "fewer"
    noun = "token" if count == 1 else "tokens"
    return f"{count} {direction} {noun}"
