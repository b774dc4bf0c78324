"""The processes that hold models, so that a crash or a hang costs one cell."""
