"""Reads a server's reply as the source's tokens. A reply that ended by itself gets an end token as its last."""

from exportgate.metrics.top_tokens import TopTokens
from exportgate.models.http.replies import Completion, ShownToken
from exportgate.pipelines.facts import Tokens
from exportgate.plan.setup import EndpointSetup
from exportgate.probes.vocabulary import ILLEGIBLE, Vocabulary

# Stands for a token that is not among the source's likeliest at its place.
UNLIKELY = -1

# A text that leaves the source's reply may have done so this many tokens earlier, with a longer token.
_STEPS_BACK = 2
# An illegible character this near to where a text leaves the source's reply may be the reason.
_NEAR_BYTES = 8


def identify(vocabulary: Vocabulary, shown: ShownToken) -> int | None:
    """Return the source's id for a token that a server shows, or None if that cannot be told."""
    # llama-server spells no special token, and no part of a character.
    if shown.id is not None and vocabulary.spell(shown.id).startswith(shown.spelling):
        return shown.id
    return vocabulary.find(shown.spelling)


def shown_tokens(setup: EndpointSetup, reply: Completion) -> Tokens:
    """Return the tokens that come with a reply's log-probabilities, up to the first that cannot be told."""
    if not reply.steps:
        return ()
    tokens: list[int] = []
    for number, step in enumerate(reply.steps, start=1):
        token = identify(setup.vocabulary, step.chosen)
        is_blank_last = number == len(reply.steps) and not step.chosen.spelling
        if token is None and is_blank_last:
            break
        # llama-server joins the tokens of one character into one entry, which has the last one's id.
        if token is None or step.chosen.id not in (None, token):
            return tuple(tokens)
        tokens.append(token)
    if reply.ended and not set(tokens[-1:]) & set(setup.stop_ids):
        tokens += setup.stop_ids[:1]
    return tuple(tokens)


def tokens_in_text(setup: EndpointSetup, reply: Completion, source: TopTokens) -> Tokens:
    """Return the source's own tokens for as long as a reply's text has them, and then the one by which it leaves."""
    vocabulary = setup.vocabulary
    own: Tokens = tuple(source.tokens.tolist())
    # Before each of the source's tokens: the text that is still to come, and whether servers trim whitespace there.
    places = [(reply.text.encode(), True)]
    for token in own:
        rest, is_trimmed = places[-1]
        after = None if token in setup.stop_ids else _after(vocabulary, token, rest, is_trimmed)
        if after is None:
            break
        stays_trimmed = is_trimmed and not vocabulary.visible(token).strip()
        places.append((after, stays_trimmed or token in vocabulary.marks))

    agreed = len(places) - 1
    rest, _ = places[-1]
    if agreed == len(own) or ILLEGIBLE.encode() in rest[:_NEAR_BYTES]:
        return own[:agreed]
    if not rest.strip():
        return own[:agreed] + (setup.stop_ids[:1] if reply.ended else ())
    step, token = _likeliest_way_out(vocabulary, source, places)
    return (*own[:step], token)


def _after(vocabulary: Vocabulary, token: int, text: bytes, is_trimmed: bool) -> bytes | None:
    """Return what is left of a text after a token, or None if it does not start with that token."""
    spelling = vocabulary.spell(token)
    if is_trimmed:
        spelling, text = spelling.lstrip(), text.lstrip()
    if text.startswith(spelling):
        return text[len(spelling) :]
    # Servers trim a reply's end too, and leave marks out.
    if text == spelling.rstrip():
        return b""
    return text if token in vocabulary.marks else None


def _likeliest_way_out(vocabulary: Vocabulary, source: TopTokens, places: list[tuple[bytes, bool]]) -> tuple[int, int]:
    """Return the step and the token that best explain why a text leaves the source's reply at the last place."""
    last = len(places) - 1
    rest, is_trimmed = places[last]
    unexplained = rest.lstrip() if is_trimmed else rest
    ways = [(float("inf"), last, UNLIKELY)]
    for step in range(max(0, last - _STEPS_BACK), last + 1):
        logprobs = source.logprobs(step)
        best = max(logprobs.values())
        for token, logprob in logprobs.items():
            after = _after(vocabulary, token, *places[step])
            if after is not None and len(after) < len(unexplained):
                ways.append((best - logprob, step, token))
    _, step, token = min(ways)
    return step, token
