"""A model's stages, what is known about a checkpoint, and the probes that its stages can be fed."""
