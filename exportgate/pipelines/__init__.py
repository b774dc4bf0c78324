"""Stages, the state between them, and the one loop and one tracer that serve every kind of model."""
