"""KL from stored odds, intervals, the judging texts, and the verdict on a budget."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats

from exportgate.core.errors import Inconclusive, Refused
from exportgate.judge import quality
from exportgate.judge.larger_samples import score_on
from exportgate.judge.quality import within_budget
from exportgate.metrics.comparison import compare
from exportgate.metrics.intervals import Bootstrap, percentile, ratio
from exportgate.metrics.measure import KIND_KL, MEAN_KL, P99_KL, PERPLEXITY_RATIO, TOP1, figure
from exportgate.metrics.odds import Losses, Odds
from exportgate.pipelines.facts import DecoderFacts
from exportgate.probes.judging_reader import JudgingText, read_judging_texts, spelled, usual_sample
from exportgate.reports.metric_words import word_for
from exportgate.reports.score_text import passage_lines
from exportgate.samples import texts
from exportgate.samples.judging_texts import KINDS
from exportgate.scoring.scores import Passage, score_passages, worst_passages
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.pretrained import load_tokenizer
from tests import gate
from tests.answers import NATURAL, answer, off
from tests.test_judge import SWAPPED, judging


def sides(width, spread, noise):
    chance = np.random.default_rng(0)
    logits = spread * chance.normal(size=(100, width))
    return answer(logits + noise * chance.normal(size=logits.shape)), answer(logits)


@pytest.mark.parametrize(
    ("width", "spread", "noise", "share"),
    [(2, 1, 0.1, 1e-4), (512, 3, 0.1, 1e-4), (2000, 4, 0.1, 0.005), (2000, 0.1, 0.5, 0.03), (2000, 4, 1e-4, 0.02)],
)
def test_kl_from_the_stored_odds_is_that_from_whole_logits(width, spread, noise, share, tmp_path):
    ours, theirs = sides(width, spread, noise)
    Odds.of(theirs).save(tmp_path / "odds.npz")
    found = Losses.estimated(ours, Odds.load(tmp_path / "odds.npz"))
    exact = Losses.exact(ours, theirs, compare(ours, theirs))
    right = special.rel_entr(*(special.softmax(each.logits.astype(float), axis=1) for each in (theirs, ours))).sum(1)
    assert found.kl.mean() == pytest.approx(right.mean(), rel=share, abs=0)
    assert np.array_equal(found.choices, exact.choices)
    assert np.allclose(found.extra_loss, exact.extra_loss, atol=1e-5)
    assert np.allclose(found.sureness, exact.sureness, atol=1e-5)
    assert (tmp_path / "odds.npz").stat().st_size < 100 * 3200


def test_a_token_that_the_odds_do_not_hold_is_still_seen():
    ours, theirs = sides(5000, 4, 0)
    ours.logits[0, theirs.logits[0].argmin()], ours.logits[1, 7] = 30, np.nan
    kl = Losses.estimated(ours, Odds.of(theirs)).kl
    assert kl[0] == pytest.approx(compare(ours, theirs).kl[0], rel=0.02)
    assert (kl[0] > 10, kl[1], kl[2:].max() < 1e-12) == (True, np.inf, True)
    with pytest.raises(Refused, match="100 rows of 4999 columns"):
        Losses.estimated(replace(ours, logits=ours.logits[:, 1:]), Odds.of(theirs))


def test_an_interval_of_many_inputs_is_scipys():
    tally = np.random.default_rng(0).gamma(4, size=(300, 2))
    right = stats.bootstrap(tally.T, lambda a, b, axis: a.sum(axis) / b.sum(axis), paired=True, n_resamples=2000)
    found = Bootstrap([""] * 300, range(300)).interval(ratio(tally))
    assert found == pytest.approx(right.confidence_interval, abs=0.015)


@pytest.mark.parametrize("kinds", [[3] * 5, [1, 2, 3, 4, 5] * 9])
def test_an_interval_holds_the_truth_as_often_as_it_says(kinds):
    kinds, chance = np.array(kinds), np.random.default_rng(0)
    bootstrap = Bootstrap(kinds.tolist(), range(len(kinds)))
    # Kinds differ fivefold, and the texts of a kind by a third.
    tallies = (np.stack([kinds * chance.gamma(9, 1 / 9, len(kinds)), 0 * kinds + 1], 1) for _ in range(300))
    held = np.mean([low <= 3 <= high for low, high in (bootstrap.interval(ratio(tally)) for tally in tallies)])
    assert 0.91 < held < 0.985


def test_few_inputs_have_no_interval_and_pieces_of_one_count_once():
    tally = np.stack([np.arange(20.0), np.ones(20)], 1)
    apart, fives, fours = (Bootstrap([""] * 20, np.arange(20) // n).interval(ratio(tally)) for n in (1, 4, 5))
    assert fours is None
    assert np.ptp(fives) > 1.8 * np.ptp(apart)


@pytest.mark.parametrize("size", [1, 20, 700])
def test_the_percentile_is_numpys(size):
    values = np.random.default_rng(0).exponential(size=(10, size))
    found = Bootstrap([""] * 10, range(10)).value(percentile(list(values), 0.99))
    assert found == np.quantile(values, 0.99, method="inverted_cdf")


def passage(kind, label, kl):
    count = len(kl)
    choices = np.stack([np.full(count, 50), 50 + (np.array(kl) > 1)], 1)
    losses = Losses(np.arange(count), np.arange(count) + 1, np.array(kl), np.array(kl), choices, 0 * choices + 0.5)
    return Passage(kind, label, tuple(range(count)), losses)


def test_each_kind_is_scored_apart_and_the_worst_passage_is_shown_at_its_worst():
    passages = [passage(kind, str(n), [kl] * 20) for kind, kl in (("prose", 0.1), ("code", 0.3)) for n in range(5)]
    passages[-1].losses.kl[10], passages[-1].losses.choices[10, 1] = 10.3, 51
    score = score_passages(passages)
    expected = {MEAN_KL: 0.25, P99_KL: 0.3, TOP1: 0.995, PERPLEXITY_RATIO: np.exp(0.2), KIND_KL: 0.4}
    assert (score.values, score.count, score.inputs) == (pytest.approx(expected), 200, 10)
    assert score.kinds["prose"].intervals[MEAN_KL] == pytest.approx((0.1, 0.1))
    assert 0.15 < score.intervals[MEAN_KL][0] < 0.25 < 0.35 < score.intervals[MEAN_KL][1]
    worst = worst_passages(passages, lambda rows: ["".join(f" {id}" for id in ids) for ids in rows])
    lines = list(passage_lines({"passages": worst[:1]}))
    assert lines[0] == "code, KL 0.8, and 10.3 after ' 0 1 2 3 4 5 6 7 8 9 10'"
    assert [line.split() for line in lines[1:]] == [
        ["reference:", "'", "50'", "(50%)"],
        ["artifact:", "'", "51'", "(50%)"],
    ]
    passages[0].losses.kl[0] = np.inf
    score = score_passages(passages)
    assert (score.values[MEAN_KL], score.kinds["code"].values[MEAN_KL]) == (np.inf, pytest.approx(0.4))


def test_figures_near_one_keep_the_digits_that_count():
    assert list(map(figure, (0.004123, 0.9512, 0.999872, 1.00412, 1.2345, 1, None))) == (
        ["0.00412", "0.951", "0.99987", "1.0041", "1.234", "1", "inf"]
    )


def read(folder, vocabulary=10**6):
    tokenizer = load_tokenizer(folder, False)
    decoder = DecoderFacts(vocabulary, tuple(tokenizer(texts.PASSAGE)["input_ids"]) if tokenizer else ())
    return read_judging_texts(Checkpoint(folder, ""), decoder)


@pytest.mark.parametrize("template", [None, "{{ raise_exception('no') }}", "nothing", "whole"])
def test_the_usual_sample_has_4000_tokens_of_every_kind_and_leaves_more(llama_checkpoint, tmp_path, template):
    tokenizer = load_tokenizer.__wrapped__(llama_checkpoint, False)
    turns = "Always be brief.{% for each in messages %}[{{ each.role }}]\n{{ each.content }}{% endfor %}"
    tokenizer.chat_template = turns if template == "whole" else template
    tokenizer.save_pretrained(tmp_path)
    first = usual_sample(every := read(tmp_path))
    assert sum(len(text.ids) - text.skipped for text in first) >= 4000
    assert ({text.kind for text in first}, len(every), len(first) < 60) == (set(KINDS), 80, True)
    chat = next(text for text in first if text.kind == "chat")
    (scored,) = spelled(Checkpoint(tmp_path, ""), [chat.ids[chat.skipped + 1 :]])
    assert ("[assistant]" in scored, "brief" in scored, "tomato plants" in scored) == (template == "whole", False, True)


def test_random_ids_stand_in_without_a_tokenizer(tmp_path):
    first = usual_sample(read(tmp_path, 99))
    assert (sum(len(text.ids) for text in first), max(max(text.ids) for text in first)) == (4000, 98)


@pytest.mark.parametrize(("opened", "skipped"), [(False, 0), (True, 0), (True, 6)])
@pytest.mark.parametrize("width", [1, 4, 11, 50])
def test_a_short_artifact_is_scored_on_every_token_once(opened, skipped, width):
    pieces = JudgingText("", "", tuple(range(11)), skipped, opened).pieces(width)
    assert [id for ids, first in pieces for id in ids[first:]] == list(range(skipped, 11))
    assert all(len(ids) <= width and (ids[0] == 0 or not opened or width == 1) for ids, _ in pieces)


WITHIN, AROUND, OVER = (0.1, 0.2), (0.4, 0.6), (0.7, 0.8)


@pytest.mark.parametrize(
    ("probes_hold", "intervals", "verdict", "drawn"),
    [
        (True, [WITHIN, OVER], None, 1),
        (False, [WITHIN], None, 1),
        (True, [AROUND, WITHIN], None, 2),
        (False, [AROUND, OVER], AssertionError, 2),
        (False, [OVER, WITHIN], AssertionError, 1),
        (False, [AROUND, AROUND], Inconclusive, 2),
        (True, [AROUND, AROUND], Inconclusive, 2),
        (True, [AROUND], Inconclusive, 1),
        (True, [OVER], AssertionError, 1),
        (True, [(np.inf, np.inf)], AssertionError, 1),
    ],
)
def test_the_whole_sample_decides_a_budget(monkeypatch, probes_hold, intervals, verdict, drawn):
    budgets, drawn_so_far = {"max_kl": 0.5, "min_top1": 0}, []
    metrics, values = (MEAN_KL, TOP1, KIND_KL, P99_KL), {KIND_KL: 0}
    ours = {NATURAL: off() if probes_hold else SWAPPED}
    prove = judging(ours, twin=1.5, budgets=budgets, metrics=metrics, values=values)

    def samples(setup, answers, probes):
        short = score_on(setup, answers, probes)
        drawn_so_far.clear()
        for interval in intervals:
            drawn_so_far.append(interval)
            yield replace(short, values={**short.values, MEAN_KL: np.mean(interval)}, intervals={MEAN_KL: interval})

    monkeypatch.setattr(quality, "growing_samples", samples)
    raised = None
    try:
        prove(within_budget, [NATURAL])
        prove.evidence.require_proof()
    except (AssertionError, Inconclusive) as error:
        raised = type(error)
    assert (raised, len(drawn_so_far), prove.evidence.details["drew_more"]) == (verdict, drawn, drawn > 1)


@pytest.mark.parametrize(
    ("error", "positions", "setting", "draws"),
    [
        (0, 128, {}, False),
        (0, 127, {}, True),
        (2e-3, 128, {}, True),
        ([[1e-4, -1e-4]], 128, {"budgets": {"max_kl": 1e-7}}, True),
        (0, 128, {"twin": 0.1}, True),
        (0, 128, {"budgets": {"max_kind_kl": 0.1}}, True),
        (0, 128, {"budgets": {"max_p99_kl": 0.1}}, True),
    ],
)
def test_only_fp32_noise_far_within_its_budgets_needs_no_larger_sample(monkeypatch, error, positions, setting, draws):
    drawn = []
    monkeypatch.setattr(quality, "growing_samples", lambda *_: drawn.append(1) or ())
    right = off(0, positions)
    prove = judging({NATURAL: answer(right.logits + error)}, {NATURAL: right}, **setting)
    prove(within_budget, [NATURAL])
    assert bool(drawn) == draws


def test_replies_to_images_are_held_to_the_budget_by_themselves(monkeypatch):
    prove = judging(twin=1.5, budgets={"max_kl": 0.5})
    passages = [passage("prose", str(n), [0.1] * 200) for n in range(5)] + [passage("pictures", "0", [0.9] * 20)]

    def samples(setup, answers, probes):
        score = score_passages(passages)
        yield replace(score, values=score_on(setup, answers, probes).values | score.values)

    monkeypatch.setattr(quality, "growing_samples", samples)
    with pytest.raises(AssertionError, match=r"mean_kl is 0\.9, over .* on the replies to images"):
        prove(within_budget, [NATURAL])


@pytest.fixture(scope="module")
def run(tmp_path_factory, store):
    folder = tmp_path_factory.mktemp("scores")

    def run(models):
        entry = '[models.{}]\nminiature = "llama"\ntargets = ["onnx-int8"]\n{}\n'
        gate.write_matrix(folder, "".join(entry.format(*each) for each in models.items()))
        return gate.run(folder, f"--store={store}", "-k", "test_within_budget")

    run.folder = folder
    return run


@pytest.fixture(scope="module")
def measured(run):
    outcome = run({"free": "", "tight": "budgets.onnx-int8.max_kl = 1e-9"})
    assert list(outcome.statuses().values()) == ["passed", "failed"], outcome.output
    return *(cell["checks"][0] for cell in outcome.cells.values()), (run.folder / "reports" / "index.html").read_text()


def test_a_language_model_is_scored_by_kind_and_a_miniature_only_against_a_budget(measured):
    free, tight, page = measured
    assert (free["compared"] <= 512, tight["compared"] >= 4000, list(tight["kinds"])) == (True, True, list(KINDS))
    for name in ("mean_kl", "p99_kl", "top1", "perplexity_ratio"):
        assert tight["intervals"][name][0] < tight["metrics"][name] < tight["intervals"][name][1]
    wanted = (*map(word_for, KINDS), "reference", "artifact")
    assert all(word in text for text in (tight["message"], page) for word in wanted)
    assert all(words in page for words in ("99th", "The worst passages"))


def test_a_budget_inside_the_interval_is_inconclusive_even_if_it_is_a_known_failure(run, measured):
    known = 'known_failures = [{ target = "onnx-int8", check = "test_within_budget", reason = "it is lossy" }]'
    budget = f"budgets.onnx-int8.max_kl = {measured[1]['metrics']['mean_kl']}"
    outcome = run({"inside": budget, "known": f"{budget}\n{known}"})
    for cell in outcome.cells.values():
        (check,) = cell["checks"]
        assert (check["inconclusive"], check["drew_more"], check["inputs"]) == (True, True, 80), outcome.output
        assert ("is inside its interval" in check["message"], cell["verdict"]) == (True, "not proven")
    assert outcome.code == 5
