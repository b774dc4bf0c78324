"""Checkpoints that are stored quantised. The gate works from a copy in fp32, so nothing else need know their layouts."""
