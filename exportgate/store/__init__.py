"""Immutable objects keyed by content, and the verdicts on them."""
