"""From two answers to a verdict: metrics, limits, assertions and diagnosis."""
