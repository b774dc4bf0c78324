"""Real architectures, small, with seeded random weights."""
