"""The grid, the report's files and the history, built from pytest's test reports alone."""
