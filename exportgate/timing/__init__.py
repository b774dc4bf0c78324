"""How fast an artifact is, and whether it is slower than another."""
