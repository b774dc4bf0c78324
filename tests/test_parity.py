"""Metrics, limits and probes, on arrays alone."""

from dataclasses import replace

import hypothesis
import numpy as np
import pytest
from exportgate.tasks.text_generation.facts import Facts
from exportgate.tasks.text_generation.probe import PAD, Probe, real
from exportgate.tasks.text_generation.probes import make_probes
from exportgate.tasks.text_generation.shapes import draw_shapes
from hypothesis import strategies

from exportgate.core.errors import GateError
from exportgate.core.limits import Limits
from exportgate.core.precision import Precision, Rounding
from exportgate.parity.answer import Answer
from exportgate.parity.evidence import Measure
from exportgate.parity.metrics import compare, require_responsive
from exportgate.parity.policy import Policy

PROBE = Probe.of("any", [1, 2])
LOGITS = np.random.default_rng(0).normal(size=(200, 50))
FACTS = Facts(
    vocabulary=5000,
    max_length=8192,
    layers=2,
    parameters=1,
    tied_parameters=0,
    all_parameters=1,
    matrix_sizes=[],
    pad_id=0,
    stop_ids=[1],
    special_ids=list(range(4700, 5000)),
    boundaries=[(96, "window"), (1024, "window"), (4096, "RoPE switch")],
    cache={},
    incremental=True,
    passage=list(range(10, 500)),
    scripts=[[3, 4, 5]],
    prompts=[[6, 7, 8]],
    inputs=[],
    notes=[],
)


def answer(logits):
    logits = np.asarray(logits, np.float32)
    positions = np.arange(len(logits))
    return Answer(np.stack([0 * positions, positions], 1), logits, positions, logits, 0 * positions)


def noisy(size, seed=1):
    return answer(LOGITS + size * np.random.default_rng(seed).normal(size=LOGITS.shape))


def holds(actual, twin=None, precision="int8"):
    stated = Precision(precision, Rounding(precision)) if twin else Precision()
    policy = Policy(stated, {}, PROBE, lambda probe, rounding: answer(LOGITS) if rounding == Rounding() else twin, None)
    return all(measure.holds for measure in policy.broken(PROBE, compare(actual, answer(LOGITS))))


def test_kl_by_hand():
    found = compare(answer(np.log([[0.5, 0.25, 0.25]])), answer(np.log([[0.25, 0.25, 0.5]]))).metrics()
    assert found["mean_kl"] == pytest.approx(0.25 * np.log(0.5) + 0.5 * np.log(2))
    assert (found["top1"], found["perplexity_ratio"]) == (0, pytest.approx(0.5))


def test_fp32_allows_noise_and_no_shift():
    assert holds(noisy(1e-5))
    assert not holds(answer(LOGITS + 0.01))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_one_value_that_is_not_finite_fails(value):
    logits = LOGITS.copy()
    logits[7, 7] = value
    assert not holds(answer(logits))
    assert not Measure("any", np.nan, 1).holds


def test_a_twin_explains_error_of_its_own_size_only():
    assert holds(noisy(0.02), twin=noisy(0.02, seed=2))
    assert not holds(noisy(0.08), twin=noisy(0.02, seed=2))


def test_unrelated_logits_fail_however_lossy_the_twin():
    assert holds(noisy(0.8), twin=noisy(0.8, seed=2), precision="int4")
    assert not holds(answer(LOGITS[::-1]), twin=noisy(0.8, seed=2), precision="int4")


@pytest.mark.parametrize(
    ("logits", "message"),
    [(np.zeros((0, 5)), "no position"), (np.ones((3, 5)), "same score"), (np.full((3, 5), np.nan), "not finite")],
)
def test_a_reference_that_proves_nothing_is_an_error(logits, message):
    with pytest.raises(GateError, match=message):
        require_responsive(answer(logits))


def test_a_reference_that_ignores_its_input_is_an_error():
    with pytest.raises(GateError, match="same output for any input"):
        require_responsive(answer(np.tile(LOGITS[0], (9, 1))))


def test_seeds_draw_their_own_cases_even_in_ci(monkeypatch):
    monkeypatch.setenv("CI", "true")
    assert draw_shapes(1) == draw_shapes(1) != draw_shapes(2)
    assert all(len(set(draw_shapes(seed))) >= 25 for seed in range(5))


def test_probes_follow_the_config():
    probes = make_probes(FACTS, Limits(), {}, 1024, 0)
    assert probes.coverage["crossed"] == ["window at 96", "window at 1024"]
    assert probes.coverage["not_reached"] == ["RoPE switch at 4096"]
    assert {token for probe in probes.special for token in probe.rows[0]} >= set(FACTS.special_ids)
    assert {token for probe in probes.vocabulary for token in probe.rows[0]} >= {0, 4999}
    assert [probe.width for probe in make_probes(FACTS, Limits(), {}, 4096, 0).long] == [4096, 4097, 4112]


@hypothesis.seed(0)
@hypothesis.settings(
    max_examples=12, deadline=None, database=None, suppress_health_check=[hypothesis.HealthCheck.nested_given]
)
@hypothesis.given(
    strategies.builds(
        Limits,
        padding=strategies.sampled_from(["any", "left", "right", "none"]),
        max_batch=strategies.none() | strategies.integers(1, 4),
        max_length=strategies.none() | strategies.integers(1, 130),
        cache=strategies.booleans(),
        chunks=strategies.sampled_from(["any", "alone", "none"]),
        static=strategies.just(False),
    )
)
def test_probes_and_their_shrinks_stay_inside_any_limits(limits):
    probes = make_probes(replace(FACTS, inputs=[[9] * 300]), limits, {}, 200, 0)
    # Only the reference answers the upgrade's probes.
    fitted = [probe for suite in probes.groups if suite != "upgrade" for probe in probes.of_suite(suite)]
    shrunk = [smaller for probe in fitted for smaller in probe.forced().simpler((0, probe.width // 2))]
    for probe in fitted + shrunk:
        assert sum(probe.steps) == probe.width
        assert min(probe.steps) > 0
        assert all(real(row) for row in probe.rows)
        assert len(probe.rows) <= (limits.max_batch or 99)
        assert probe.width + probe.generate <= (limits.max_length or 9999)
        assert limits.padding in ("any", "left") or not probe.padded_left
        assert limits.padding in ("any", "right") or not probe.padded_right
        assert limits.cache or len(probe.steps) == 1
        assert not probe.reorder or (
            len(probe.reorder) == len(probe.rows) > max(probe.reorder) and len(probe.steps) > 1
        )
        if limits.chunks == "none" or (limits.chunks == "alone" and (len(probe.rows) > 1 or PAD in probe.rows[0])):
            assert set(probe.steps[1:]) <= {1}


def test_a_short_context_still_gets_steps_through_the_cache():
    probes = make_probes(replace(FACTS, max_length=16), Limits(), {}, 1024, 0)
    assert all(len(probe.steps) > 3 for probe in (*probes.decode, *probes.stepwise))


def test_unrelated_logits_fail_with_no_twin_too():
    unrelated = answer(LOGITS[::-1])
    policy = Policy(Precision("int4", None), {}, PROBE, lambda probe, rounding: answer(LOGITS), lambda probe: unrelated)
    assert not all(measure.holds for measure in policy.broken(PROBE, compare(unrelated, answer(LOGITS))))


def test_a_near_miss_passes_only_if_another_draw_of_the_rounding_shows_it_too():
    def passes(actual, second, probe=replace(PROBE, rows=((3, 4),))):  # noqa: B008
        def reference(probe, rounding):
            return answer(LOGITS) if rounding == Rounding() else noisy(0.02, seed=2)

        policy = Policy(Precision("int8", Rounding("int8")), {}, PROBE, reference, None, False, lambda *_: second)
        return all(measure.holds for measure in policy.broken(probe, compare(actual, answer(LOGITS))))

    assert passes(noisy(0.06), second=noisy(0.06, seed=3))
    assert not passes(noisy(0.06), second=noisy(0.02, seed=3))
    assert not passes(noisy(0.06), second=noisy(0.06, seed=3), probe=PROBE), "natural text got a second chance"
    assert not passes(noisy(0.5), second=noisy(0.5, seed=3))


@hypothesis.seed(0)
@hypothesis.settings(max_examples=60, deadline=None, database=None)
@hypothesis.given(strategies.integers(0, 999), strategies.floats(0, 3), strategies.floats(0.5, 20))
def test_metrics_have_their_properties(seed, size, factor):
    exact, other = answer(LOGITS[:9]), noisy(size, seed).first(9)
    same, found = compare(exact, exact).metrics(), compare(other, exact).metrics()
    assert (same["max_error"], same["mean_kl"], same["top1"]) == (0, 0, 1)
    assert 0 <= found["mean_error"] <= found["max_error"] + 1e-12
    assert found["mean_kl"] >= 0
    scaled = compare(answer(other.logits * factor), answer(exact.logits * factor)).metrics()
    assert scaled["max_error"] == pytest.approx(found["max_error"], abs=1e-5)
    shifted = compare(answer(other.logits + factor), exact).metrics()
    assert shifted["mean_kl"] == pytest.approx(found["mean_kl"], abs=1e-4)
