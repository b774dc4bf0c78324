"""Checkpoints that are stored quantised. The gate works from a copy in fp32, so only this knows their layouts."""
