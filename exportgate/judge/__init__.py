"""Pure functions from answers and limits to evidence. Nothing here loads or runs a model."""
