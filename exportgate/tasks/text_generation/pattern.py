"""Reads a failing probe that cannot be made simpler: whatever is left of it is needed for the fault to show."""

from exportgate.tasks.text_generation.facts import Facts
from exportgate.tasks.text_generation.probe import Probe, real


def pattern(probe: Probe, facts: Facts, depends_on_content: bool) -> list[str]:
    hints = []
    if probe.padded_left:
        hints.append('only with left padding (if you never pad on the left, declare limits = { padding = "right" })')
    if probe.padded_right:
        hints.append("only with right padding")
    if probe.reorder:
        hints.append("only after rows are reordered")
    elif len(probe.steps) > 1:
        hints.append("only through the cache" + (", with several tokens in a step" if probe.steps[-1] > 1 else ""))
    if len(probe.rows) > 1:
        hints.append(f"only in a batch of {len(probe.rows)} or more")
    if probe.width > max(2, len(probe.steps)):
        near = [
            f", and the config's {kind} is {size}" for size, kind in facts.boundaries if abs(probe.width - size) < 3
        ]
        hints.append(f"from position {probe.width} (counting from 1){''.join(near)}")
    elif probe.width == 2 and not hints:
        hints.append("from the second token, so in attention or positions")
    if depends_on_content:
        token = real(probe.rows[0])[-1]
        special = ", a special or added token" if token in facts.special_ids else ""
        hints.append(f"not with all tokens (here the last is id {token}{special})")
    return hints or ["even for a single token, so not in the mask, the positions or the cache"]
