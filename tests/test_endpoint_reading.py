"""Reading a server's reply as the source's tokens, and estimating a loss from what it shows."""

from types import SimpleNamespace

import numpy as np
import pytest

from exportgate.judge.endpoint import prompts
from exportgate.judge.endpoint.reading import UNLIKELY, shown_tokens, tokens_in_text
from exportgate.metrics.served_loss import Choice, kl_from_choices, kl_over_shown
from exportgate.metrics.top_tokens import TopTokens
from exportgate.models.http.replies import Completion, ShownStep, ShownToken
from exportgate.probes.script import Prompt
from exportgate.probes.vocabulary import Vocabulary

SPELLINGS = (b"<end>", b"<think>", b" the", b" there", b" cat", b" dog", b"\n", b"\xc3", b"\xa9")
END, THINK, THE, THERE, CAT, DOG, NEWLINE, FIRST_BYTE, SECOND_BYTE = range(len(SPELLINGS))
SETUP = SimpleNamespace(vocabulary=Vocabulary(SPELLINGS, frozenset({END, THINK})), stop_ids=(END,))


@pytest.mark.parametrize(
    ("own", "text", "ended", "read"),
    [
        ((THE, CAT, END), " the cat", True, (THE, CAT, END)),
        # Servers trim both ends, and leave marks out or not.
        ((THE, CAT, NEWLINE, END), "the cat", True, (THE, CAT, NEWLINE, END)),
        ((THINK, NEWLINE, CAT), "cat", False, (THINK, NEWLINE, CAT)),
        ((THINK, CAT), "<think> cat", False, (THINK, CAT)),
        ((THE, CAT, END), " the dog the", False, (THE, DOG)),
        # The server's token is longer than the source's, and starts alike.
        ((THE, CAT, END), " there cat", False, (THERE,)),
        ((THE, CAT, END), " the bird", False, (THE, UNLIKELY)),
        ((THE, CAT, END), " the", True, (THE, END)),
        ((THE, END), " the cat", False, (THE, CAT)),
        ((THE, FIRST_BYTE, SECOND_BYTE), " the\u00e9", False, (THE, FIRST_BYTE, SECOND_BYTE)),
        ((THE, FIRST_BYTE, CAT), " the\ufffd cat", False, (THE,)),
    ],
)
def test_a_text_is_read_up_to_the_token_by_which_it_leaves_the_sources_reply(own, text, ended, read):
    source = TopTokens.of(own, np.eye(len(SPELLINGS))[list(own)])
    assert tokens_in_text(SETUP, Completion(text, ended), source) == read


@pytest.mark.parametrize(
    ("shown", "ended", "read"),
    [
        ([(b" the", None), (b" cat", None)], False, (THE, CAT)),
        ([(b" the", THE), (b"", END)], True, (THE, END)),
        ([(b" the", None), (b"", None)], True, (THE, END)),
        ([(b" the", None)], True, (THE, END)),
        # llama-server joins the tokens of one character, and Ollama spells neither.
        ([(b" the", THE), (b"\xc3\xa9", SECOND_BYTE), (b" cat", CAT)], True, (THE,)),
        ([(b" the", None), ("\ufffd".encode(), None), (b" cat", None)], True, (THE,)),
    ],
)
def test_shown_tokens_are_read_up_to_the_first_that_cannot_be_told(shown, ended, read):
    steps = tuple(ShownStep(ShownToken(spelling, 0.0, token), ()) for spelling, token in shown)
    assert shown_tokens(SETUP, Completion("", ended, steps=steps)) == read


def test_kl_is_the_same_whether_or_not_a_server_has_normalised_over_what_it_shows():
    source = dict(enumerate(np.log([0.5, 0.25, 0.125])))
    assert kl_over_shown(source, {token: value + 3 for token, value in source.items()}, source) == pytest.approx(0)
    flat = dict.fromkeys(source, 0.0)
    assert kl_over_shown(source, flat, source) == pytest.approx(np.log(3) - 0.9557, abs=1e-4)


@pytest.mark.parametrize("noise", [0.1, 0.5])
def test_the_loss_that_is_estimated_from_greedy_choices_is_the_true_one(noise):
    random = np.random.default_rng(0)
    logits = -np.sort(-3 * random.normal(size=(4000, 50)))
    served = logits + noise * random.normal(size=logits.shape)
    log_p, log_q = (each - np.logaddexp.reduce(each, axis=1, keepdims=True) for each in (logits, served))
    true = (np.exp(log_p) * (log_p - log_q)).sum(axis=1).mean()

    choices = [
        Choice(0, token, row[0] - row[token], row[0] - row, 1 - np.exp(2 * row).sum())
        for row, token in zip(log_p, served.argmax(axis=1), strict=True)
    ]
    estimate = kl_from_choices(choices)
    assert estimate.low < estimate.value < estimate.high
    assert estimate.value == pytest.approx(true, rel=0.3)


def test_whitespace_that_joins_a_template_around_a_text_is_no_fault_of_the_tokenizer():
    plain, other, spaced = (Prompt(text, text, ids=(1, 2)) for text in ("a b", "c d", " e f"))
    assert prompts._uneven_counts({plain: 30, other: 30, spaced: 29}) == []
    assert len(prompts._uneven_counts({plain: 0, other: 0, spaced: -1})) == 1
