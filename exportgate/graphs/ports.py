"""The names of a cache's inputs and outputs, as optimum and onnxruntime-genai write them."""

import re

PAST, PRESENT = "past_key_values.", "present."
CONV, RECURRENT, INDEXER = "conv_state", "recurrent_state", "indexer"
_REPLACED = re.compile(rf"\d+\.({CONV}|{RECURRENT})(_\d+)?$")


def slot(layer: int, kind: str, index: int = 0) -> str:
    """What follows PAST or PRESENT. A layer with several states of one kind numbers those after the first."""
    return f"{layer}.{kind}" + f"_{index}" * bool(index)


def is_cross(name: str) -> bool:
    """Whether a port holds cross-attention's keys or values, which come from the encoder and never grow."""
    return name.startswith((PAST, PRESENT)) and ".encoder." in name


def is_replaced(name: str) -> bool:
    """Whether a port holds state of a fixed size, which starts as zeros and which each step replaces."""
    return bool(_REPLACED.search(name))
