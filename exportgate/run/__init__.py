"""Runs a cell: builds its artifact, and loads models to answer the requests of its plan."""
