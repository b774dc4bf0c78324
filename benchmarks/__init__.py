"""Measurements of the project, run as `python -m benchmarks.NAME` from the top of the repository."""
