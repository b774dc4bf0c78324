"""Whether a server picks its likeliest token, ends a reply where the source does, and streams the same text."""

from collections.abc import Sequence

from exportgate.core.errors import NotApplicable, NotChecked
from exportgate.judge.endpoint.asking import accepted, replies_to, request_for, usual_route
from exportgate.judge.endpoint.loss import FP32_KL, Loss
from exportgate.judge.endpoint.reading import identify, shown_tokens
from exportgate.judge.endpoint.same_model import usual_loss
from exportgate.judge.endpoint.scoring import Ending, ScoredReply, where
from exportgate.judge.evidence import Evidence
from exportgate.metrics.served_loss import noise_scale, surprise
from exportgate.models.clients.base import common_prefix_length
from exportgate.models.http.replies import Completion, Refusal, Route
from exportgate.plan.answers import Answers
from exportgate.plan.server_requests import Complete, Stream
from exportgate.plan.setup import EndpointSetup
from exportgate.probes.script import Prompt
from exportgate.probes.vocabulary import ILLEGIBLE

# Servers round their log-probabilities, so two that are this near may be a tie.
_TIE = 0.02
# Rounding is no explanation for what it would cause less often than once in e to this power, or 8,000 runs.
_MOST_SURPRISE = 9
# A reply that logit_bias forces has room for this many tokens.
_FORCED_TOKENS = 3
_STREAMED_PROMPTS = 6
_QUOTED_CHARACTERS = 40


def picks_its_likeliest_token(setup: EndpointSetup, answers: Answers) -> Evidence:
    """At temperature 0 each token is its own likeliest, so it applies no penalty that the source does not ask for."""
    _require_replies(setup)
    route = setup.offers.routes[0]
    if not route.top_logprobs:
        raise NotApplicable("it shows no log-probabilities, so a penalty would count as loss in test_same_model")
    prompts = setup.script.scored
    replies = replies_to(setup, answers, route, prompts)
    passed_over = [each for pair in zip(prompts, replies, strict=True) for each in _passed_over(setup, *pair)]
    steps = sum(len(reply.steps) for reply in replies)
    if not passed_over:
        return Evidence(steps)
    problem = (
        f"Sampling: at temperature 0 it passes over its own likeliest token in {len(passed_over)} of {steps} steps, "
        f"such as {passed_over[0]}. Turn off its default penalties, such as repeat_penalty."
    )
    return Evidence(steps, [problem])


def spells_its_tokens(setup: EndpointSetup, answers: Answers) -> Evidence:
    """The text of each reply is that of the tokens whose log-probabilities come with it."""
    _require_replies(setup)
    route = setup.offers.routes[0]
    if not route.top_logprobs:
        raise NotApplicable("it shows only text, which test_same_model reads")
    evidence = Evidence()
    for prompt, reply in zip(setup.script.scored, replies_to(setup, answers, route, setup.script.scored), strict=True):
        tokens = shown_tokens(setup, reply)
        spelt = b"".join(map(setup.vocabulary.visible, tokens)).decode(errors="ignore")
        # Servers trim the text on both sides of a mark such as <think>, and may or may not write the mark.
        marks = [
            setup.vocabulary.word(token)
            for token in tokens
            if token in setup.vocabulary.marks and token not in setup.stop_ids
        ]
        said, spelt = _comparable(reply.text, marks), _comparable(spelt, marks)
        is_read_in_part = len(tokens) < len(reply.steps) or not reply.steps
        # A stop string is left out of the text. test_stop_rules reports that.
        lacks_stop_string = reply.ended and bool(said) and spelt.startswith(said)
        evidence.compared += 1
        if said != spelt and not lacks_stop_string and not (is_read_in_part and said.startswith(spelt)):
            same = common_prefix_length(said, spelt)
            said, spelt = (text[same : same + _QUOTED_CHARACTERS] for text in (said, spelt))
            problem = f"Tokenizer: in its reply to {prompt.name}, it writes {said!r} where its tokens spell {spelt!r}."
            return Evidence(evidence.compared, [problem])
    return evidence


def stops_alike(setup: EndpointSetup, answers: Answers) -> Evidence:
    """It ends a reply at each of the source's end tokens, and nowhere else but at the limit."""
    _require_replies(setup)
    loss = usual_loss(setup, answers)
    by_both, by_server, by_source = _ended_by(loss, "both"), _ended_by(loss, "server"), _ended_by(loss, "source")

    evidence = Evidence(len(loss.replies), _over_the_limit(setup, answers, loss))
    if _is_beyond_rounding(loss, by_server, occasions=len(loss.choices) + len(by_server)):
        place = _widest(setup, by_server)
        cure = "Look for a stop string or an end token that the source does not have."
        evidence.problems.append(
            f"Stop rules: it ends {_replies(by_server)} that the source goes on with, as {place}. {cure}"
        )
    if _is_beyond_rounding(loss, by_source, occasions=len(by_both) + len(by_source)):
        place = _widest(setup, by_source)
        cure = f"Give it the source's end tokens, {list(setup.stop_ids)}."
        evidence.problems.append(
            f"Stop rules: it goes on with {_replies(by_source)} that the source ends, as {place}. {cure}"
        )
    if not evidence.problems:
        seen = {int(reply.source.ids[ending.step, 0]) for reply, ending in by_both}
        evidence.merge(
            _of_forced_ends(setup, answers, loss.route, [each for each in setup.stop_ids if each not in seen])
        )
    evidence.record(ended_alike=len(by_both))
    return evidence


def streams_alike(setup: EndpointSetup, answers: Answers) -> Evidence:
    """A streamed reply has the text of an unstreamed one, and ends for the same reason."""
    _require_replies(setup)
    script, route = setup.script, usual_route(setup)
    # The last of the tokenizer's samples are in other languages, whose characters a stream may split.
    samples = script.texts_in_chats if route.is_chat else script.texts
    evidence = Evidence()
    for prompt in (*script.scored[:_STREAMED_PROMPTS], *samples[-2:]):
        evidence.merge(_of_stream(setup, answers, route, prompt))
        if evidence.problems:
            return evidence
    if not evidence.compared:
        evidence.doubts.append("It answers one request differently each time, so a stream has nothing to equal.")
    return evidence


def _require_replies(setup: EndpointSetup) -> None:
    if setup.script.embeds:
        raise NotApplicable("an embedder generates nothing")


def _comparable(text: str, marks: Sequence[str]) -> str:
    """Return a text without what servers differ on: some marks, the whitespace beside them, and broken characters."""
    for mark in marks:
        text = "".join(text.replace(mark, "").split())
    return text.replace(ILLEGIBLE, "").strip()


def _passed_over(setup: EndpointSetup, prompt: Prompt, reply: Completion) -> list[str]:
    """Return each step of a reply at which the server's likeliest token was not the one that it said, in words."""
    tokens = shown_tokens(setup, reply)
    places = []
    for number, step in enumerate(reply.steps[: len(tokens)]):
        best = max(step.top, key=lambda shown: shown.logprob, default=step.chosen)
        is_repeat = identify(setup.vocabulary, best) in (*prompt.ids, *tokens[:number])
        is_penalised_by_source = is_repeat and setup.script.repetition_penalty != 1
        if best.logprob - step.chosen.logprob > _TIE and not is_penalised_by_source:
            words = [shown.spelling.decode(errors="replace") for shown in (best, step.chosen)]
            places.append(f"{words[0]!r} for {words[1]!r} in its reply to {prompt.name}")
    return places


def _over_the_limit(setup: EndpointSetup, answers: Answers, loss: Loss) -> list[str]:
    """Return a problem if a reply that is said to have reached max_tokens has more tokens than that, or far fewer."""
    limit = setup.script.reply_tokens
    for reply in replies_to(setup, answers, loss.route, setup.script.scored):
        # Some servers count the end token, or one that they have not sent.
        if reply.tokens and (reply.tokens > limit + 1 or (not reply.ended and reply.tokens < limit - 1)):
            return [f"Stop rules: with max_tokens = {limit}, it cuts a reply at {reply.tokens} tokens."]
    return []


def _ended_by(loss: Loss, who: str) -> list[tuple[ScoredReply, Ending]]:
    return [(reply, reply.ending) for reply in loss.replies if reply.ending and reply.ending.who == who]


def _is_beyond_rounding(loss: Loss, endings: Sequence[tuple[ScoredReply, Ending]], occasions: int) -> bool:
    """Return whether some endings, out of so many occasions for them, are more than the server's loss explains."""
    # A logit's error is twice the usual one often enough.
    scale = 2 * noise_scale(max(loss.kl.high, FP32_KL), loss.choices)
    return surprise([ending.gap for _, ending in endings], occasions, scale) > _MOST_SURPRISE


def _widest(setup: EndpointSetup, endings: Sequence[tuple[ScoredReply, Ending]]) -> str:
    reply, ending = max(endings, key=lambda each: each[1].gap)
    return where(setup, reply, ending.step)


def _replies(endings: Sequence[object]) -> str:
    return f"{len(endings)} replies" if len(endings) > 1 else "a reply"


def _of_forced_ends(setup: EndpointSetup, answers: Answers, route: Route, stop_ids: Sequence[int]) -> Evidence:
    """Make the server say each of some end tokens by logit_bias, if it obeys that."""
    if not stop_ids:
        return Evidence()
    query = setup.script.scored[0].query(route.is_chat)
    # A word from the middle of the prose, with which no reply starts.
    prose = setup.script.prose
    assert prose
    control = max(prose.ids[:100], key=lambda token: len(setup.vocabulary.visible(token)))
    trial = answers.get(Complete(query, _FORCED_TOKENS, favoured=control))
    if isinstance(trial, Refusal) or trial.text.count(setup.vocabulary.word(control).strip()) < 2:
        return Evidence(not_checked=[f"whether it stops at the ids {list(stop_ids)}, since no reply came to them"])

    problems = []
    for token in stop_ids:
        reply = answers.get(Complete(query, _FORCED_TOKENS, favoured=token))
        if isinstance(reply, Completion) and not reply.ended:
            name = f"{setup.vocabulary.word(token)!r} (id {token})"
            problems.append(f"Stop rules: made to say {name}, it goes on. The source ends a reply there.")
    return Evidence.of_problems(len(stop_ids), problems)


def _of_stream(setup: EndpointSetup, answers: Answers, route: Route, prompt: Prompt) -> Evidence:
    """Return the evidence of one prompt. It is empty if the server's own replies to that prompt vary."""
    query, limit = prompt.query(route.is_chat), setup.script.reply_tokens

    def streamed(repeat: int) -> Completion:
        result = answers.get(Stream(query, limit, repeat))
        if isinstance(result, Refusal):
            raise NotChecked(f"streaming, which it refuses: {result}")
        return result

    def whole(repeat: int) -> Completion:
        return accepted(answers.get(Complete(query, limit, repeat=repeat)), prompt)

    if _said(streamed(0)) == _said(accepted(answers.get(request_for(setup, route, prompt)), prompt)):
        return Evidence(1)
    # A prompt that is in the server's cache is computed in another order, which may tip a near-tie.
    wholes = {_said(whole(1)), _said(whole(2))}
    if not wholes.isdisjoint({_said(streamed(0)), _said(streamed(1))}):
        return Evidence(1)
    if len(wholes) > 1:
        return Evidence()
    return Evidence(1, [_other_stream(prompt, streamed(1), whole(2))])


def _said(reply: Completion) -> tuple[str, bool]:
    """Return a reply's text and whether it ended. Servers trim only a whole reply, and drop an unfinished character."""
    return reply.text.strip().rstrip(ILLEGIBLE).rstrip(), reply.ended


def _other_stream(prompt: Prompt, streamed: Completion, whole: Completion) -> str:
    (streamed_text, _), (whole_text, _) = _said(streamed), _said(whole)
    if streamed_text == whole_text:
        return f"Streaming: its reply to {prompt.name} has another finish_reason when it is streamed."
    same = common_prefix_length(streamed_text, whole_text)
    said, right = (text[same : same + _QUOTED_CHARACTERS] for text in (streamed_text, whole_text))
    return f"Streaming: from character {same + 1} of its reply to {prompt.name}, it streams {said!r} for {right!r}."
