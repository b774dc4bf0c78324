"""The suites' own claims, planned and judged on toy models that give whole logits, their likeliest tokens, or text."""

import inspect
from dataclasses import dataclass, replace

import numpy as np
import pytest

from exportgate.core.errors import NotApplicable
from exportgate.core.limits import Limits
from exportgate.core.precision import EXACT, Precision, Rounding
from exportgate.judge.evidence import Evidence
from exportgate.judge.proving import Prove
from exportgate.models.base import Model
from exportgate.models.capabilities import Capabilities, Returns
from exportgate.models.graph import recording
from exportgate.models.pytorch.shared_passes import can_share_passes, longest_sequences
from exportgate.pipelines.pipeline import ExportTraits
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import PAD, TokenPlan, real
from exportgate.plan.claims import claim, claim_of
from exportgate.plan.planning import is_stored, make_plan
from exportgate.plan.sides import ReferenceSide
from exportgate.plugin.suites import SUITES, all_checks, suite_module
from exportgate.probes.groups import make_probes
from exportgate.verdict.roles import Role
from tests.judging import Rounds, make_setup
from tests.test_probes import CAUSAL

FACTS = replace(CAUSAL, decoder=replace(CAUSAL.decoder, depends_only_on_prefix=True, stop_ids=(), boundaries=()))
PROBES = make_probes(FACTS, Limits(), ExportTraits(), 200, 0)
TABLE = 3 * np.random.default_rng(0).normal(size=(997, FACTS.decoder.vocabulary)).astype(np.float32)
CHECKS = {name: check for suite in SUITES for name, check in vars(suite_module(suite)).items() if name in all_checks()}
ON_LOGITS = [
    "test_prompt",
    "test_whole_vocabulary",
    "test_long_prompt",
    "test_one_token_per_step",
    "test_several_tokens_per_step",
    "test_edges",
    "test_padded_batch",
    "test_drawn_shapes",
]
AGAINST_ITSELF, GENERATION = "test_rows_match_themselves_alone", "test_greedy_generation"


@dataclass
class Toy(Model):
    """A causal model whose logits are a row of a table, picked by a hash of the tokens so far."""

    returns: Returns = Returns.VALUES
    # The size of its error, and whether padding gets into its hash.
    noise: float = 0
    reads_padding: bool = False

    def logits(self, row):
        state, states = 0, []
        for token in row:
            if token != PAD or self.reads_padding:
                state = (31 * state + token + 2) % len(TABLE)
            states.append(state)
        return TABLE[states] + self.noise * TABLE[::-1][states]

    def answer(self, probe):
        plan = probe.plan
        if plan.generate:
            row = list(plan.rows[0])
            for _ in range(plan.generate):
                row.append(int(self.logits(row)[-1].argmax()))
            whole = recording.generated(plan, self.logits(row)[plan.width - 1 : -1], stopped=False)
        else:
            whole = recording.decoded(plan, [{"logits": np.stack([self.logits(row) for row in plan.rows])}])
        if self.returns is Returns.TEXT:
            assert plan.generate, "a model that gives only text was asked for logits"
            return replace(whole, sketch=whole.sketch[:0], logits=whole.logits[:0])
        return _likeliest(whole) if self.returns is Returns.TOP_K else whole


def _likeliest(whole, count=5):
    ids = np.argsort(-whole.logits, axis=1)[:, :count]
    chances = np.take_along_axis(whole.logits - np.logaddexp.reduce(whole.logits, axis=1, keepdims=True), ids, 1)
    kept = np.arange(len(ids))
    return replace(whole, where=whole.where[whole.kept], sketch=chances, kept=kept, logits=chances, top_ids=ids)


def setup_for(model, precision=None):
    return make_setup(precision, FACTS, PROBES, capabilities=Capabilities(returns=model.returns))


def run_check(name, model, precision=None):
    """Run a check's planned round and then the check itself. Return its evidence, and the rounds that it took."""

    def respond(request):
        if isinstance(request.side, ReferenceSide):
            return request.ask(Toy(noise=0.01 if request.side.rounding.weights == "int8" else 0))
        return request.ask(model)

    setup, check, rounds = setup_for(model, precision), CHECKS[name], Rounds(respond)
    rounds.run(make_plan({name: claim_of(check)}, setup).requests)
    prove = Prove(setup, rounds.settle, Evidence())
    fixtures = {"prove": prove, "probes": PROBES.only(claim_of(check).groups)}
    check(*(fixtures[each] for each in inspect.signature(check).parameters))
    prove.evidence.require_proof()
    return prove.evidence, rounds.rounds


@pytest.mark.parametrize("name", [*ON_LOGITS, AGAINST_ITSELF, GENERATION])
@pytest.mark.parametrize("precision", [Precision(), Precision("int8", Rounding("int8")), Precision("int8", None)])
def test_the_plan_holds_all_that_a_sound_model_is_asked(name, precision):
    if name == GENERATION:
        precision = Precision()
    evidence, rounds = run_check(name, Toy(noise=0 if precision.twin == EXACT else 0.01), precision)
    assert evidence.compared
    assert len(rounds) == 1


@pytest.mark.parametrize("name", [*ON_LOGITS, GENERATION])
def test_a_model_that_gives_its_likeliest_tokens_is_judged_by_the_same_claims(name):
    assert run_check(name, Toy(Returns.TOP_K))[0].compared
    with pytest.raises(AssertionError, match=r"differ from the reference's|Generated token"):
        run_check(name, Toy(Returns.TOP_K, noise=0.5))


def test_generation_alone_still_asks_whether_the_reference_responds_to_its_input():
    setup = setup_for(Toy())
    plan = make_plan({GENERATION: claim_of(CHECKS[GENERATION])}, setup)
    assert setup.original.expected(PROBES.natural[0]) in plan.of_the_reference


def test_its_likeliest_tokens_show_a_fault_under_padding():
    leaking = Toy(Returns.TOP_K, reads_padding=True)
    run_check("test_long_prompt", leaking)
    with pytest.raises(AssertionError, match="left padding"):
        run_check("test_padded_batch", leaking)
    with pytest.raises(NotApplicable, match="only top-k"):
        run_check(AGAINST_ITSELF, leaking)


def test_a_model_that_gives_only_text_is_judged_on_that_and_passes_nothing_else():
    assert run_check(GENERATION, Toy(Returns.TEXT))[0].compared
    with pytest.raises(AssertionError, match="Generated token"):
        run_check(GENERATION, Toy(Returns.TEXT, noise=0.5))
    for name in (*ON_LOGITS, AGAINST_ITSELF):
        with pytest.raises(NotApplicable, match="only text"):
            run_check(name, Toy(Returns.TEXT))


def plan_for(precision, names=(*ON_LOGITS, AGAINST_ITSELF, GENERATION, "test_within_budget")):
    return make_plan({name: all_checks()[name] for name in names}, setup_for(Toy(), precision))


def test_a_second_target_asks_the_reference_for_nothing_but_its_twin():
    first, second = plan_for(Precision()), plan_for(Precision.claimed("fp16"))
    new = set(second.of_the_reference) - set(first.of_the_reference)
    assert new
    assert all(request.side.rounding != EXACT for request in new)


def test_checks_share_requests_and_an_answer_is_kept_until_its_last_check():
    plan = plan_for(Precision(), ["test_prompt", "test_within_budget"])
    natural = setup_for(Toy()).original.actual(PROBES.natural[0])
    assert [natural in requests for requests in plan.by_check.values()] == [True, True]
    assert plan.requests.count(natural) == 1
    assert not is_stored(natural)
    assert natural in plan.still_needed(finished=["test_prompt"])
    assert not plan.still_needed(finished=plan.by_check)


def test_each_row_is_cut_from_a_longest_row_that_begins_with_it():
    rows = [(1,), (1, 2), (1, 2, 3), (1, 3), (2,), (2, 1), (3,)]
    covering = longest_sequences(rows)
    assert all(covering[row][: len(row)] == row for row in rows)
    assert set(covering.values()) == {(1, 2, 3), (1, 3), (2, 1), (3,)}


def test_the_reference_is_fed_far_fewer_tokens_than_the_artifact():
    shared = [request.probe for request in plan_for(Precision()).of_the_reference if getattr(request, "shared", False)]
    rows = [real(row) for probe in shared for row in probe.plan.rows]
    assert sum(map(len, set(longest_sequences(rows).values()))) < sum(map(len, rows)) / 2


PLAN = TokenPlan.of([PAD, 3, 4], [5, 6, PAD], last_steps=[1])


@pytest.mark.parametrize(
    ("plan", "decoder", "rounding", "shares"),
    [
        (PLAN, {}, EXACT, True),
        (PLAN, {"boundaries": ((2, "window"), (4, "RoPE switch"))}, Rounding("int4", 32, "int8-block"), True),
        (PLAN, {"boundaries": ((3, "RoPE switch"),)}, EXACT, False),
        (PLAN, {"depends_only_on_prefix": False}, EXACT, False),
        (PLAN, {}, Rounding("int8", None, "int8-tensor"), False),
        (PLAN, {}, Rounding(draw=1), False),
        (replace(PLAN, reorder=(1, 0)), {}, EXACT, False),
        (replace(PLAN, gaps=(0, 0, 9)), {}, EXACT, False),
        (replace(PLAN, generate=1), {}, EXACT, False),
        (replace(PLAN, outputs=("full_hidden",)), {}, EXACT, False),
        (TokenPlan.of([3, PAD, 4]), {}, EXACT, False),
        (TokenPlan.of([3, -2, 4]), {}, EXACT, False),
    ],
)
def test_only_what_depends_on_its_prefix_alone_shares_passes(plan, decoder, rounding, shares):
    facts = replace(FACTS, decoder=replace(FACTS.decoder, **decoder))
    assert can_share_passes(facts, Probe("", plan=plan), rounding) == shares


def test_each_role_belongs_to_the_check_of_its_name():
    assert {found.role: name for name, found in all_checks().items() if found.role} == {role: role for role in Role}
    with pytest.raises(ValueError, match="know the check for DRIFT as test_drift"):
        claim(role=Role.DRIFT)(lambda: None)
