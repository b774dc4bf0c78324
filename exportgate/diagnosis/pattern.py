"""Reads a failing probe that cannot be made simpler: whatever is left of it is needed for the fault to show."""

from collections.abc import Iterator

from exportgate.pipelines.facts import Facts
from exportgate.pipelines.items import MediaItem, has_token_types
from exportgate.pipelines.pipeline import IMAGE_FEATURES
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import TokenPlan, real


def pattern(probe: Probe, facts: Facts, depends_on_content: bool) -> list[str]:
    if probe.plan and probe.plan.images and probe.served:
        return ["only with the processor in the artifact's folder, so not in a graph"]
    if probe.plan and probe.output == IMAGE_FEATURES and facts.vision:
        return [f"in the vision encoder's graph, for {facts.vision.image(probe.plan.images[0]).item.label}"]
    hints = [*(_of_source(probe, facts) if probe.items else ()), *(_of_steps(probe.plan, facts) if probe.plan else ())]
    if probe.batch > 1 and not probe.padded:
        hints.append(f"only in a batch of {probe.batch} or more")
    if probe.plan and probe.plan.width == 2 and not hints:
        hints.append("from the second token, so in attention or positions")
    if depends_on_content and probe.plan and not probe.items:
        token = real(probe.plan.rows[0])[-1]
        special = ", a special or added token" if token in facts.special_ids else ""
        hints.append(f"not with all tokens (here the last is id {token}{special})")
    elif depends_on_content:
        hints.append("not with all inputs")
    single = "one short input" if probe.items else "a single token, so not in the mask, the positions or the cache"
    return hints or [f"even for {single}"]


def _of_source(probe: Probe, facts: Facts) -> Iterator[str]:
    if probe.served:
        yield "only with the processor in the artifact's folder, so not in a graph"
    elif facts.decoder:
        part = "the encoder's graph" if probe.plan is None else "the decoder's graphs"
        yield f"in {part}" if probe.synthetic or probe.plan is None else "only from the encoder to the decoder"
    if probe.padded:
        yield f"only with {'left ' if probe.left else ''}padding, so in the mask over the source"
    first = probe.items[0]
    if isinstance(first, MediaItem) and first.size and not probe.padded and max(first.size) > first.least:
        yield f"not at every size (here {' x '.join(map(str, first.size))})"
    if len(lengths := [len(text) for text in probe.texts]) > 1:
        yield "only with padded texts, so in their mask" if len(set(lengths)) > 1 else "only with several texts"
    elif lengths and lengths[0] > 1:
        yield f"from a text of {lengths[0]} tokens"
    if any(has_token_types(item) for item in probe.items):
        yield "only for a pair of texts, so in token_type_ids (for single texts, declare limits.pairs = false)"
    elif probe.longest > 3:
        yield f"from a source of {probe.longest} tokens"


def _of_steps(plan: TokenPlan, facts: Facts) -> Iterator[str]:
    if plan.images:
        yield "only with an image, whose features are right: so in how the decoder takes them or their positions"
    if plan.padded_left:
        yield 'only with left padding (if you never pad on the left, declare limits = { padding = "right" })'
    if plan.padded_right:
        yield "only with right padding"
    if plan.reorder:
        yield "only after rows are reordered"
    elif len(plan.steps) > 1:
        yield "only through the cache" + (", with several tokens in a step" if plan.steps[-1] > 1 else "")
    if plan.farthest > max(2, len(plan.steps)) and facts.decoder and not plan.images:
        near = [
            f", and the config's {kind} is {n}" for n, kind in facts.decoder.boundaries if abs(plan.farthest - n) < 3
        ]
        yield f"from position {plan.farthest} (counting from 1){''.join(near)}"
