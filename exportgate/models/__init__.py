"""Everything that answers requests: the PyTorch reference, graphs in a runtime, and serving libraries."""
