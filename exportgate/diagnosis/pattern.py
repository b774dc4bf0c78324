"""Reads a failing probe that cannot be made simpler: whatever is left of it is needed for the fault to show."""

from dataclasses import dataclass

from exportgate.diagnosis.causes import declare
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.items import MediaItem, has_token_types
from exportgate.pipelines.pipeline import IMAGE_FEATURES
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import TokenPlan, real

_IN_THE_PROCESSOR = "only with the processor in the artifact's folder, so not in a graph"
# A source of this many tokens may be one word between two special tokens, so its length says nothing.
_SHORTEST_SOURCE = 3
# A fault that begins within this many positions of a size in the config is likely to be about that size.
_NEAR_BOUNDARY = 2


@dataclass(frozen=True)
class Trials:
    """What other probes have shown of the simplest one that fails."""

    # Whether its rows are answered otherwise when each is fed alone.
    needs_batch: bool
    # Whether the fault goes when its inputs are reworded.
    depends_on_content: bool = False
    # The greatest length that is wrong, if longer inputs are right again.
    last_wrong_length: int | None = None


def pattern(probe: Probe, facts: Facts, trials: Trials) -> list[str]:
    """Return hints at where a fault lies, from the simplest probe that shows it."""
    plan = probe.plan
    if plan and plan.images and probe.served:
        return [_IN_THE_PROCESSOR]
    if plan and probe.output == IMAGE_FEATURES and facts.vision:
        image = facts.vision.image(plan.images[0])
        return [f"in the vision encoder's graph, for {image.item.label}"]

    hints = []
    if probe.items:
        hints += _stage_hints(probe, facts)
        hints += _source_hints(probe)
    if plan:
        hints += _decoder_hints(plan, facts)
    if trials.last_wrong_length:
        hints.append(f"up to {trials.last_wrong_length} tokens, and longer inputs are right")
    if trials.needs_batch and not probe.padded:
        hints.append(f"only in a batch of {probe.batch} or more")
    if plan and plan.width == 2 and not hints:
        hints.append("from the second token, so in attention or positions")
    if trials.depends_on_content:
        hints.append(_content_hint(probe, facts))
    if hints:
        return hints
    if probe.batch > 1:
        return ["too slight to show in fewer rows, and the same for each row alone"]

    simplest = "one short input" if probe.items else "a single token, so not in the mask, the positions or the cache"
    return [f"even for {simplest}"]


def _stage_hints(probe: Probe, facts: Facts) -> list[str]:
    """Return which stage is at fault, for a probe that has inputs for an encoder."""
    if probe.served:
        return [_IN_THE_PROCESSOR]
    if not facts.decoder:
        # The encoder is the only stage.
        return []
    if probe.plan is None:
        return ["in the encoder's graph"]
    if probe.synthetic:
        return ["in the decoder's graphs"]
    return ["only from the encoder to the decoder"]


def _source_hints(probe: Probe) -> list[str]:
    """Return what the fault needs of the encoder's inputs."""
    hints = []
    if probe.padded:
        padding = "left padding" if probe.left else "padding"
        if probe.extra > 1:
            padding += f" up to {probe.longest + probe.extra} tokens or more"
        hints.append(f"only with {padding}, so in the mask over the source")

    first = probe.items[0]
    if isinstance(first, MediaItem) and first.constant is not None:
        hints.append(f"for {first.label}, so look for a division by a spread of 0, as in a norm with no epsilon")
    elif isinstance(first, MediaItem) and first.size and not probe.padded and max(first.size) > first.least:
        hints.append(f"not at every size (here {first.size_in_words})")

    text_lengths = [len(text) for text in probe.texts]
    if len(set(text_lengths)) > 1:
        hints.append("only with padded texts, so in their mask")
    elif len(text_lengths) > 1:
        hints.append("only with several texts")
    elif text_lengths and text_lengths[0] > 1:
        hints.append(f"from a text of {text_lengths[0]} tokens")

    if any(has_token_types(item) for item in probe.items):
        hints.append(f"only for a pair of texts, so in token_type_ids (for single texts, {declare('pairs', 'false')})")
    elif probe.longest > _SHORTEST_SOURCE and probe.extra <= 1:
        hints.append(f"from a source of {probe.longest} tokens")
    return hints


def _decoder_hints(plan: TokenPlan, facts: Facts) -> list[str]:
    """Return what the fault needs of the decoder's tokens, and of the steps in which they are fed."""
    hints = []
    if plan.images:
        hints.append(
            "only with an image, whose features are right: so in how the decoder takes them or their positions"
        )
    if plan.padded_left:
        hints.append(f"only with left padding (if you never pad on the left, {declare('padding', 'right')})")
    if plan.padded_right:
        hints.append("only with right padding")

    if plan.reorder:
        hints.append("only after rows are reordered")
    elif len(plan.steps) > 1:
        hint = "only through the cache"
        if plan.steps[-1] > 1:
            hint += ", with several tokens in a step"
        hints.append(hint)

    # Attention takes two tokens, and each step takes one, so a probe that is no longer says nothing of positions.
    fewest_positions = max(2, len(plan.steps))
    if plan.farthest > fewest_positions and facts.decoder and not plan.images:
        hint = f"from position {plan.farthest} (counting from 1)"
        for size, setting in facts.decoder.boundaries:
            if abs(plan.farthest - size) <= _NEAR_BOUNDARY:
                hint += f", and the config's {setting} is {size}"
        hints.append(hint)
    return hints


def _content_hint(probe: Probe, facts: Facts) -> str:
    """Return the hint for a fault that shows with some inputs and not with others."""
    if not probe.plan or probe.items:
        return "not with all inputs"
    token = real(probe.plan.rows[0])[-1]
    special = ", a special or added token" if token in facts.special_ids else ""
    return f"not with all tokens (here the last is id {token}{special})"
