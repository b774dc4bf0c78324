"""The grid and report.json, built from pytest's test reports alone."""
