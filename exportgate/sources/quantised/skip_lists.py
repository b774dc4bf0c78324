"""Holds a quantization_config's word on which layers are quantised against the tensors in the files.

An engine builds its layers from the config alone. Where the two disagree, it fails to load, reads packed values
without their scales, or leaves a layer with random weights.
"""

import re
from collections.abc import Collection, Iterator, Sequence

from exportgate.sources.quantised.declared import Settings, method_of

# The keys under which the methods list the layers that they leave alone.
_SKIP_KEYS = ("ignore", "modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules")
_MOST_LISTED = 3


def skip_list_flaws(settings: Settings, packed: Collection[str], unpacked_linear: Collection[str]) -> Iterator[str]:
    """Yield each disagreement as a clause. The arguments name the packed layers, and the other linear ones."""
    usual_key = "ignore" if _has_targets(settings) else "modules_to_not_convert"
    key = next((key for key in (*_SKIP_KEYS, "dynamic") if settings.get(key)), usual_key)
    listed_but_packed = [layer for layer in packed if _is_skipped(settings, layer)]
    if listed_but_packed:
        yield (
            f"its quantization_config lists {_listed(listed_but_packed)} as not quantised, and the files hold that "
            f"packed. Take it out of `{key}`"
        )

    packed_kinds = {_kind(layer) for layer in packed}
    unlisted = []
    for layer in unpacked_linear:
        # The other methods leave some kinds of layer alone without saying so, such as the head.
        is_expected = _is_target(settings, layer) if _has_targets(settings) else _kind(layer) in packed_kinds
        if is_expected and not _is_skipped(settings, layer):
            unlisted.append(layer)
    if unlisted:
        yield (
            f"its quantization_config says that {_listed(unlisted)} is quantised, and the files hold that as floats. "
            f"Add it to `{key}`"
        )


def _has_targets(settings: Settings) -> bool:
    return method_of(settings) == "compressed-tensors"


def _is_target(settings: Settings, layer: str) -> bool:
    """Return whether compressed-tensors quantises the weights of a linear layer, unless it is told to ignore that."""
    groups = [group for group in settings["config_groups"].values() if group.get("weights")]
    return any(target == "Linear" or _matches(target, layer) for group in groups for target in group.get("targets", ()))


def _is_skipped(settings: Settings, layer: str) -> bool:
    entries = [str(entry) for key in _SKIP_KEYS for entry in settings.get(key) or ()]
    if _has_targets(settings):
        return any(_matches(entry, layer) for entry in entries)
    # GPTQModel marks a pattern of layers to leave alone with "-:".
    entries += [f"re:{pattern[2:]}" for pattern in settings.get("dynamic") or () if pattern.startswith("-:")]
    # These methods also take any whole part of a layer's name, such as a block's name or a last part.
    return any(_matches(entry, layer) or f".{entry.strip('.')}." in f".{layer}." for entry in entries)


def _matches(entry: str, layer: str) -> bool:
    """Return whether an entry is a layer's name or, after "re:", a pattern that the name begins with."""
    if not entry.startswith("re:"):
        return entry == layer
    try:
        return bool(re.match(entry.removeprefix("re:"), layer))
    except re.error:
        return False


def _kind(layer: str) -> str:
    """Return a layer's name without the numbers of its block and its expert."""
    return re.sub(r"\b\d+\b", "*", layer)


def _listed(layers: Sequence[str]) -> str:
    more = f" and {len(layers) - _MOST_LISTED} more" if len(layers) > _MOST_LISTED else ""
    return ", ".join(sorted(layers)[:_MOST_LISTED]) + more
