"""The source in eager PyTorch, as the reference and as its twins."""
