"""Judging: pure functions from a cell's setup and its answers to `Evidence`.

Each has the form `judge(setup, answers, *probes) -> Evidence`, and loads, runs and writes nothing. One that needs a
result which is not there yet raises `Unanswered`, and is called again when it is. `proving.py` does that for suites/.

A judging function's docstring states the claim that it proves. In all of them, `ours` and `actual` are the artifact's,
and `theirs` and `expected` are the reference's. A `Measure` is a value with its limit.

What they all use:

    evidence.py          what a judging function returns, and when that lets a check pass
    comparing.py         the distance between the answers to two requests

What a difference may be:

    tolerances.py        the limits on an error, which a twin's error sets
    near_ties.py         when another generated token is no fault
    router_ties.py       the same for the experts that a router picks

The claims about answers, for any Model:

    matching.py          outputs against the reference's, or against the artifact's own
    generation.py        greedy replies, and where they stop
    cache_state.py       what a cache keeps from step to step
    consistency.py       the same input, fed again or loaded otherwise
    quality.py           scores against budgets, with `larger_samples.py` and `quality_report.py`
    labels.py            scores against the user's labels, with `score_drop.py` for how far one may fall
    runtime_defaults.py  the cost of a runtime's default rounding

The other claims are in `files/`, `serving/`, `endpoint/`, `speed.py` and `upgrade/`.
"""
