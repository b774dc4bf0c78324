"""The names of a cache's inputs and outputs, as optimum and onnxruntime-genai write them."""

import re

# The beginnings of the names of a cache's inputs, and of its outputs.
PAST = "past_key_values."
PRESENT = "present."
# The kinds of state beside keys and values.
CONV = "conv_state"
RECURRENT = "recurrent_state"
# The keys by which sparse attention picks the positions to attend to.
INDEXER = "indexer"
_REPLACED = re.compile(rf"\d+\.({CONV}|{RECURRENT})(_\d+)?$")


def slot(layer: int, kind: str, index: int = 0) -> str:
    """Return the part of a port's name after PAST or PRESENT. A layer's later states of one kind are numbered."""
    if index:
        return f"{layer}.{kind}_{index}"
    return f"{layer}.{kind}"


def is_cross(name: str) -> bool:
    """Return whether a port holds cross-attention's keys or values, which come from the encoder and never grow."""
    return name.startswith((PAST, PRESENT)) and ".encoder." in name


def is_replaced(name: str) -> bool:
    """Return whether a port holds state of a fixed size, which starts as zeros and which each step replaces."""
    return bool(_REPLACED.search(name))
