"""The probes that are made from a model's facts, for each kind of pipeline."""

import itertools
from dataclasses import replace

import hypothesis
import pytest
from hypothesis import strategies

from exportgate.core.errors import NotApplicable
from exportgate.core.limits import Limits
from exportgate.graphs.signature import SizeAxis, SizeThreshold
from exportgate.pipelines.facts import DecoderFacts, EncoderFacts, Facts, Parameters, Samples
from exportgate.pipelines.items import ImageItem, PromptItem, TextItem
from exportgate.pipelines.pipeline import ExportTraits
from exportgate.pipelines.token_plan import PAD, left_padding, real
from exportgate.plan import asks
from exportgate.plan.claims import claim, claim_of
from exportgate.probes.groups import make_probes
from exportgate.probes.shapes import draw_shapes

PASSAGE = tuple(range(10, 500))
DECODER = DecoderFacts(5000, PASSAGE, (1,), 2, boundaries=((96, "window"), (1024, "window"), (4096, "RoPE switch")))
ENCODER = EncoderFacts({"input_ids": ()}, (32,), 1.0)


def facts(item, encoder=None, decoder=None, **more):
    """`item` makes an input from some tokens."""
    builtin, natural = (item((6, 7, 8)), item((9, 8, 7, 6))), (item(PASSAGE[:40]), item(PASSAGE[40:70]))
    samples = Samples(builtin, (item((9,) * 300),), natural, natural, (item((3, 4, 5)),), passage=PASSAGE)
    samples = replace(samples, vocabulary=5000, **more)
    return Facts(samples, Parameters(1, 0, 1, ()), encoder, decoder, 8192, special_ids=tuple(range(4700, 5000)))


CAUSAL = facts(lambda ids: PromptItem("a text", opening=ids), decoder=DECODER)
KINDS = {
    "causal": CAUSAL,
    "encoder": facts(
        lambda ids: TextItem("a text", ids), ENCODER, pairs=(TextItem("a pair", (5, 6, 7, 8, 9), second=3),)
    ),
    "encoder-decoder": facts(lambda ids: TextItem("a text", ids, opening=(2,), reply=ids), ENCODER, DECODER),
}


def test_seeds_draw_their_own_cases_even_in_ci(monkeypatch):
    monkeypatch.setenv("CI", "true")
    assert draw_shapes(1) == draw_shapes(1) != draw_shapes(2)
    assert all(len(set(draw_shapes(seed))) >= 25 for seed in range(5))


def test_probes_follow_the_config():
    probes = make_probes(CAUSAL, Limits(), ExportTraits(), 1024, 0)
    assert probes.coverage.crossed == ["window at 96", "window at 1024"]
    assert probes.coverage.not_reached == ["RoPE switch at 4096"]
    assert [probe.plan.width for probe in probes.far] == [8192]
    assert {token for probe in probes.special for token in probe.plan.rows[0]} >= set(CAUSAL.special_ids)
    assert {token for probe in probes.vocabulary for token in probe.plan.rows[0]} >= {0, 4999}
    assert [probe.plan.width for probe in make_probes(CAUSAL, Limits(), ExportTraits(), 4096, 0).long] == [
        4096,
        4097,
        4112,
    ]


SHAPE_GROUPS = "long repeated decode chunks empty windows padded_decode reordered stepwise growing edges padded drawn"


def test_a_causal_models_shapes_are_cut_from_a_few_streams():
    # Were the streams to start at fixed places, all of them would start with the same token of this passage.
    decoder = replace(DECODER, passage=tuple(range(10, 47)) * 9)
    probes = make_probes(replace(CAUSAL, decoder=decoder), Limits(), ExportTraits(), 1024, 0)
    plans = [probe.plan for probe in probes.among(SHAPE_GROUPS.split())]
    rows = {real(row) for plan in plans for row in plan.rows}
    streams = [row for row in rows if not any(other != row and other[: len(row)] == row for other in rows)]
    assert len(streams) == 5
    assert sum(len(stream) for stream in streams) < 1500
    for plan in plans:
        first_tokens = [real(row)[0] for row in plan.rows]
        assert all(len(set(first_tokens[row : row + 5])) == len(first_tokens[row : row + 5]) for row in range(17))


def assert_plan_inside(plan, limits):
    assert sum(plan.steps) == plan.width
    assert min(plan.steps) > 0
    assert all(real(row) for row in plan.rows)
    assert plan.width + plan.generate <= (limits.max_length or 9999)
    assert limits.padding in ("any", "left") or not plan.padded_left
    assert limits.padding in ("any", "right") or not plan.padded_right
    assert limits.cache or len(plan.steps) == 1
    assert not plan.reorder or (len(plan.reorder) == len(plan.rows) > max(plan.reorder) and len(plan.steps) > 1)
    if limits.chunks == "none" or (limits.chunks == "alone" and (len(plan.rows) > 1 or PAD in plan.rows[0])):
        assert set(plan.steps[1:]) <= {1}


def assert_items_inside(probe, limits):
    assert len(probe.items) == probe.batch
    assert all(item.second < len(item.ids) for item in probe.items)
    assert probe.longest + probe.extra <= (limits.max_length or 9999)
    assert not probe.padded or limits.padding in ("any", "left" if probe.left else "right")
    assert limits.pairs or not any(item.second for item in probe.items)


@pytest.fixture(scope="module")
def shapes_drawn_once():
    shapes = draw_shapes(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("exportgate.probes.shapes.draw_shapes", lambda seed: shapes)
        yield


@pytest.mark.usefixtures("shapes_drawn_once")
@pytest.mark.parametrize("kind", KINDS)
@hypothesis.seed(0)
# Shrinking a failure takes minutes, and Limits are small enough to read as they are.
@hypothesis.settings(max_examples=12, deadline=None, database=None, phases=[hypothesis.Phase.generate])
@hypothesis.given(
    strategies.builds(
        Limits,
        padding=strategies.sampled_from(["any", "left", "right", "none"]),
        max_batch=strategies.none() | strategies.integers(1, 4),
        max_length=strategies.none() | strategies.integers(1, 130),
        cache=strategies.booleans(),
        chunks=strategies.sampled_from(["any", "alone", "none"]),
        static=strategies.just(False),
        pairs=strategies.booleans(),
    )
)
def test_probes_and_their_shrinks_stay_inside_any_limits(kind, limits):
    thresholds = (SizeThreshold(SizeAxis.BATCH, 3), *(SizeThreshold(SizeAxis.LENGTH, size) for size in (3, 60)))
    probes = make_probes(KINDS[kind], limits, ExportTraits(size_thresholds=thresholds), 200, 0)
    # Only the reference answers the watched probes.
    fitted = probes.among(name for name in probes.groups if "watched" not in name)
    shrunk = [
        smaller
        for probe in fitted
        for smaller in probe.forced().simpler(
            (0, (probe.plan or probe).size // probe.batch // 2), limits.padding == "left"
        )
    ]
    for probe in fitted + shrunk:
        assert 0 < probe.batch <= (limits.max_batch or 99)
        if probe.items:
            assert_items_inside(probe, limits)
        if probe.plan:
            # After an encoder, a decoder is padded on the right.
            assert_plan_inside(probe.plan, replace(limits, padding="right") if probe.items else limits)


def test_far_positions_are_reached_by_gaps_or_by_a_real_input_or_are_named():
    with_gaps = replace(CAUSAL, decoder=replace(DECODER, takes_gaps=True))
    (gapped,) = make_probes(with_gaps, Limits(), ExportTraits(takes_positions=True), 1024, 0).far
    assert (gapped.plan.width, gapped.plan.width + gapped.plan.gaps[-1]) == (96, 8192)
    costly = make_probes(replace(CAUSAL, max_length=131072), Limits(), ExportTraits(), 1024, 0)
    assert costly.far == ()
    assert "positions 1041 to 131072" in costly.coverage.not_reached
    with pytest.raises(NotApplicable, match="no limit that other probes do not reach"):
        _ = make_probes(replace(CAUSAL, max_length=512), Limits(), ExportTraits(), 1024, 0).far


def with_thresholds(kind, *sizes, axis=SizeAxis.LENGTH, limits=None, **changes):
    traits = ExportTraits(size_thresholds=tuple(SizeThreshold(axis, size) for size in sizes))
    return make_probes(replace(KINDS[kind], **changes), limits or Limits(), traits, 1024, 0)


def added(probes, kind, group):
    usual = with_thresholds(kind).among([group])
    return [probe for probe in probes.among([group]) if probe not in usual]


def test_a_decoder_is_probed_on_both_sides_of_a_threshold_with_padding_and_through_its_cache():
    probes = with_thresholds("causal", 300)
    assert [probe.plan.steps for probe in added(probes, "causal", "edges")] == [(299,), (300,), (301,)]
    assert max(left_padding(row) for probe in probes.padded for row in probe.plan.rows) > 300
    assert [probe.plan.steps for probe in added(probes, "causal", "windows")] == [(298, 1, 1, 1, 1, 1), (3, 301)]


@pytest.mark.parametrize("kind", ["encoder", "encoder-decoder"])
def test_an_encoder_is_probed_on_both_sides_of_a_threshold_and_with_padding_past_it(kind):
    probes = with_thresholds(kind, 300)
    assert {299, 300, 301} <= {probe.longest for probe in probes.edges if not probe.synthetic}
    lengths = [len(item.ids) for item in probes.padded[-1].items]
    assert min(lengths) < 20 < 300 < max(lengths)


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_threshold_gets_batches_whose_neighbours_differ(kind):
    batches = added(with_thresholds(kind, 32, axis=SizeAxis.BATCH), kind, "edges")
    assert [probe.batch for probe in batches] == [31, 32, 33]
    assert all(one != other for one, other in itertools.pairwise(batches[-1].rows_alone()))


def test_a_long_threshold_is_fed_in_one_step_if_that_is_cheap_and_is_named_if_not():
    assert [probe.plan.steps for probe in with_thresholds("causal", 2048).edges[-3:]] == [(2047,), (2048,), (2049,)]
    costly = with_thresholds("causal", 2048, parameters=Parameters(10**9, 0, 10**9, ()))
    assert "the graph's threshold at length 2048" in costly.coverage.not_reached
    assert added(costly, "causal", "edges") == []
    wide = with_thresholds("encoder", 100_000, axis=SizeAxis.BATCH)
    assert wide.coverage.not_reached == ["the graph's threshold at batch size 100000"]


def test_a_threshold_that_is_in_the_config_or_past_the_limit_costs_nothing():
    assert with_thresholds("causal", 95, 1024, 4096, 8192) == with_thresholds("causal")


@pytest.mark.parametrize("kind", KINDS)
def test_a_graph_that_cannot_be_read_gets_a_ladder_of_padded_batches(kind):
    probes = make_probes(KINDS[kind], Limits(), ExportTraits(size_thresholds=None), 1024, 0)
    ladder = added(probes, kind, "edges")
    widths = [probe.plan.width if probe.plan else probe.longest for probe in ladder]
    assert widths == [rung + 16 for rung in (64, 96, 128, 192, 256, 384, 512, 768, 1024)]
    assert all(probe.padded or probe.plan.padded_left for probe in ladder)


def test_no_probe_is_compared_with_its_own_answer():
    images = facts(lambda ids: ImageItem("an image"), EncoderFacts({"pixel_values": (3, 8, 8)}, (32,), 1.0))
    images = replace(images, samples=replace(images.samples, vocabulary=0), max_length=None)
    assert make_probes(images, Limits(), ExportTraits(), 200, 0).batched
    with pytest.raises(NotApplicable, match="one plain row at a time"):
        _ = make_probes(images, Limits(max_batch=1), ExportTraits(), 200, 0).batched


@pytest.mark.parametrize("limit", [8, 9, 10, 99])
def test_a_growing_cache_goes_on_from_the_same_tokens(limit):
    first, last = (
        probe.plan for probe in make_probes(CAUSAL, Limits(max_length=limit), ExportTraits(), 200, 0).growing
    )
    assert (first.rows[0], first.steps) == (last.rows[0][:-2], last.steps[:-2])


@pytest.mark.parametrize("kind", ["causal", "encoder-decoder"])
def test_a_short_context_still_gets_steps_through_the_cache(kind):
    probes = make_probes(replace(KINDS[kind], max_length=16), Limits(), ExportTraits(), 1024, 0)
    assert all(len(probe.plan.steps) > 3 for probe in (*probes.decode, *probes.stepwise))


def test_a_claim_gets_only_the_groups_that_it_declares():
    @claim(
        asks.against_reference("text", "edges"),
        asks.against_itself("batched"),
        asks.scores("scored"),
        asks.probes_only("decode"),
    )
    def check(): ...

    every = make_probes(KINDS["encoder"], Limits(), ExportTraits(), 200, 0)
    probes = every.only(claim_of(check).groups)
    assert set(probes.groups) == {"text", "edges", "batched", "scored", "decode"}
    assert probes.text == every.text
    with pytest.raises(NotApplicable, match="generates nothing"):
        _ = probes.decode
    with pytest.raises(AttributeError, match="'long', or the claim does not declare it"):
        _ = probes.long
    assert not every.only(claim_of(lambda: None).groups).groups
