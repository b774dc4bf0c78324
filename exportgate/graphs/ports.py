"""How the names of a cache's inputs and outputs begin, as optimum writes them."""

PAST, PRESENT = "past_key_values.", "present."


def is_cross(name: str) -> bool:
    """Whether a port holds cross-attention's keys or values, which come from the encoder and never grow."""
    return name.startswith((PAST, PRESENT)) and ".encoder." in name
