"""Tracing and editing ONNX graphs, for the exporters."""
