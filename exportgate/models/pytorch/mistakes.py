"""The settings that servers get wrong, as changes to the reference.

Such a mistake may cost less than rounding does. It shows in that the server is nearer to the reference that makes it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from exportgate.pipelines.facts import Facts
from exportgate.sources.config_files import settings_in_use

SMALLER_ROPE_BASE = "a smaller RoPE base"
LARGER_ROPE_BASE = "a larger RoPE base"
NO_WINDOW = "no sliding window"

# A base that is off by a factor of 2 or more is nearer to one of these than to the right one.
_ROPE_FACTORS = {SMALLER_ROPE_BASE: 1 / 3, LARGER_ROPE_BASE: 3.0}
_ENDLESS = 2**30


def possible_mistakes(folder: Path, facts: Facts, length: int) -> list[str]:
    """Return the mistakes that would change a checkpoint's answers to a prompt of this length."""
    assert facts.decoder
    mistakes: list[str] = []
    if any("rope" in name or "rotary" in name for name in settings_in_use(folder)):
        mistakes += _ROPE_FACTORS
    if any(kind == "window" and size < length for size, kind in facts.decoder.boundaries):
        mistakes.append(NO_WINDOW)
    return mistakes


@contextmanager
def making(model: Any, mistake: str) -> Iterator[None]:
    """Have a loaded model make a mistake during a block. With "", it makes none."""
    if mistake == NO_WINDOW:
        with _without_window(model):
            yield
    elif mistake:
        with _with_rope_base_times(model, _ROPE_FACTORS[mistake]):
            yield
    else:
        yield


@contextmanager
def _without_window(model: Any) -> Iterator[None]:
    config = model.config.get_text_config()
    window = getattr(config, "sliding_window", None)
    config.sliding_window = window and _ENDLESS
    try:
        yield
    finally:
        config.sliding_window = window


@contextmanager
def _with_rope_base_times(model: Any, factor: float) -> Iterator[None]:
    """RoPE's frequency i of n is the base to the power of -i / n."""
    import torch

    buffers = [buffer for name, buffer in model.named_buffers() if name.endswith("inv_freq")]
    originals = [buffer.clone() for buffer in buffers]
    for buffer in buffers:
        buffer *= factor ** (-torch.arange(len(buffer)) / len(buffer))
    try:
        yield
    finally:
        for buffer, original in zip(buffers, originals, strict=True):
            buffer.copy_(original)
