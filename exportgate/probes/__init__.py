"""The inputs that each claim feeds to a model."""
