"""Tracing and editing graphs, for the exporters."""
