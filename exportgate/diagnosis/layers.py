"""Says where in a model the artifact's inner values first part from the reference's."""

from collections.abc import Mapping

from exportgate.judge.tolerances import MARGINS
from exportgate.metrics.measure import MAX_ERROR

# Relative errors of an inner value that need no explaining.
_FP32_NOISE = 5e-5
_UNKNOWN_ROUNDING = 0.3


def first_wrong_layer(errors: Mapping[str, float], twin_errors: Mapping[str, float] | None) -> str:
    """Return the place in words: a module where the graph is ours, and otherwise a layer's keys or values.

    The errors are by names such as "module model.layers.0" and "cache 0.key", in the order in which they are computed.
    `twin_errors` is None if the artifact's rounding is unknown.
    """

    def is_wrong(name: str) -> bool:
        if twin_errors is None:
            return errors[name] > _UNKNOWN_ROUNDING
        return errors[name] > max(_FP32_NOISE, MARGINS[MAX_ERROR] * twin_errors.get(name, 0))

    modules = [name for name in errors if name.startswith("module")]
    for index, name in enumerate(modules):
        if is_wrong(name):
            agreed = f"; it agrees up to {_bare(modules[index - 1])}" if index else ""
            return f"first at the output of {_bare(name)} (relative error {errors[name]:.2g}){agreed}"
    cached = [name for name in errors if name.startswith("cache")]
    for name in cached:
        if is_wrong(name):
            return _in_cache(_bare(name), errors[name])
    if modules:
        return f"every module agrees, so after {_bare(modules[-1])}"
    if cached:
        last_layer = _bare(cached[-1]).partition(".")[0]
        return f"every layer's keys and values agree, so in layer {last_layer} or after it"
    return "unknown: this graph shows none of its layers"


def _bare(name: str) -> str:
    """Return a name without its first word, which is "module" or "cache"."""
    return name.partition(" ")[2]


def _in_cache(name: str, error: float) -> str:
    """Return where the fault lies, given the first cached tensor that is wrong, such as "3.key"."""
    layer, part = name.split(".")
    before = f"layer {int(layer) - 1}" if layer != "0" else "the embedding"
    where = f"first in the {part.replace('_', ' ')}s of layer {layer} (relative error {error:.2g})"
    return f"{where}, so in {before} or in how layer {layer} makes them"
