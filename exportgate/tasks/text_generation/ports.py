"""How the names of a cache's inputs and outputs begin, as optimum writes them."""

PAST, PRESENT = "past_key_values.", "present."
