"""The statistics, on seeded synthetic samples; two sides on one core; and the lock that timing takes."""

import math
import random
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from scipy.stats import mstats

from exportgate.reports.series import find_steps
from exportgate.timing.interleaving import Side, compare_on_one_core
from exportgate.timing.lock import TimingLock
from exportgate.timing.one_core import can_share
from exportgate.timing.speed_verdict import MOST_LOADS, decide_speed, interval, keeps_up_at_best
from exportgate.timing.workload import Workload
from exportgate.workers.worker import WorkerLauncher
from tests.chores import Chores


def verdicts(true_ratio, noise, trials=400):
    """Two metrics, of which one has changed. One load in ten is unlucky, by up to 12%."""
    chance = random.Random(0)

    def draw():
        return math.exp(chance.gauss(0, noise) + (chance.uniform(-0.12, 0.12) if chance.random() < 0.1 else 0))

    return Counter(decide_speed(lambda: {"a": true_ratio * draw(), "b": draw()}, 1.05).verdict for _ in range(trials))


def test_nothing_changed_is_no_alarm():
    found = verdicts(1.0, 0.04)
    assert found["slower"] <= 400 / 50
    assert found["same"] + found["faster"] >= 0.98 * 400


def test_ten_per_cent_more_is_caught():
    assert verdicts(1.1, 0.04)["slower"] >= 0.95 * 400


def test_a_gain_is_called_faster():
    assert verdicts(0.8, 0.03)["faster"] >= 0.98 * 400


def test_a_slowdown_within_the_threshold_is_not_a_failure():
    found = verdicts(1.02, 0.02)
    assert found["slower"] <= 400 / 50
    assert found["same"] >= 0.95 * 400


@pytest.mark.exports
def test_great_noise_is_said_to_be_so_and_rarely_hides_a_slowdown():
    assert verdicts(1.0, 0.4, 50).most_common(1)[0][0] == "too noisy"
    found = verdicts(1.1, 0.4)
    assert found["same"] + found["faster"] <= 400 / 50


def test_sampling_ends_when_time_does():
    ratios = iter([0.7, 1.4] * MOST_LOADS)
    decision = decide_speed(lambda: {"a": next(ratios)}, 1.05, out_of_time=lambda: True)
    assert (decision.verdict, decision.loads) == ("too noisy", 8)


@pytest.mark.parametrize(("true_ratio", "least", "most"), [(1.0, 0, 4), (1.5, 360, 400)])
def test_best_times_pass_a_busy_neighbour_and_stop_a_gross_slowdown(true_ratio, least, most):
    chance = random.Random(0)

    def load():
        """One request in three runs clear, and the others take up to 2.5 times as long."""
        return [[{"a": cost * max(1, chance.uniform(0.25, 2.5))} for cost in (1, true_ratio)] for _ in range(2)]

    assert least <= sum(not keeps_up_at_best(load, 1.25) for _ in range(400)) <= most


@pytest.mark.parametrize("count", [4, 7, 20])
def test_the_interval_covers_the_truth_as_often_as_it_claims(count):
    chance = random.Random(count)
    found = [interval([math.exp(chance.gauss(0, 0.05)) for _ in range(count)]) for _ in range(2000)]
    assert 0.92 < sum(each.low < 1 < each.high for each in found) / 2000 < 0.98


@pytest.mark.parametrize(("count", "cut"), [(4, 0), (5, 0), (6, 1), (11, 2), (30, 5)])
def test_the_interval_is_that_of_a_trimmed_mean(count, cut):
    logarithms = np.random.default_rng(count).normal(0, 0.05, count)
    found = interval(np.exp(logarithms))
    expected = mstats.trimmed_mean_ci(logarithms, limits=((cut + 1e-9) / count,) * 2)
    assert np.log([found.low, found.high]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("values", "changed", "steps"),
    [
        ([10, 10.2, 9.9, 13, 13.1, 12.8], set(), [3]),
        ([10, 10.2, 9.9, 15, 10.1, 10], set(), []),
        ([10, 10.2, 9.9, 15], set(), []),
        ([10, 15], {1}, []),
        ([10, 15, 15], {1}, [1]),
        ([10, 10.3, 10.1], {1}, []),
        ([10, 10, 20, 10, 10], {2, 3}, []),
        ([10, 13, 9, 12, 10, 13, 12, 13], set(), []),
    ],
)
def test_steps_in_a_history(values, changed, steps):
    assert find_steps(values, 1.1, changed) == steps


def test_a_size_needs_no_later_run_to_confirm_it():
    assert find_steps([10, 10, 20, 10, 15], 1.1, {2, 3, 4}, noisy=False) == [2, 3, 4]


@pytest.mark.exports
@pytest.mark.skipif(not can_share(), reason="needs Linux's scheduler statistics")
@pytest.mark.parametrize(
    ("new", "verdict", "how"),
    [
        (Chores(), "same", "on one core"),
        (Chores(on_one=0.03), "slower", "on one core"),
        (Chores(asleep=0.03), "slower", "on one core"),
        (Chores(on_several=0.09), "slower", "on 2 threads"),
    ],
)
def test_work_stalls_and_lost_parallelism_all_count(new, verdict, how, tmp_path, monkeypatch):
    monkeypatch.setattr("exportgate.timing.interleaving._SECONDS_PER_LOAD", 0.04)
    launcher = WorkerLauncher(tmp_path / "log", 600, print, fresh=True, threads=2)
    decision = compare_on_one_core(Side(Chores(), launcher), Side(new, launcher), Workload(), 3)
    assert (decision.verdict, how in decision.how) == (verdict, True), decision


@pytest.mark.exports
def test_timing_and_other_work_exclude_each_other():
    def other_process_gets(mode):
        script = f"from exportgate.timing.lock import TimingLock; TimingLock(print)._lock.acquire_{mode}(timeout=0.1)"
        return subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0

    timing_lock = TimingLock(print)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tempfile.tempdir", None)
        timing_lock.share()
    assert (other_process_gets("read"), other_process_gets("write")) == (True, False)
    timing_lock.alone()
    assert not other_process_gets("read")
    timing_lock.release()
    assert other_process_gets("write")
