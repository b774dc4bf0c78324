"""What to check: models.toml, and the cells that a command line selects from it."""
