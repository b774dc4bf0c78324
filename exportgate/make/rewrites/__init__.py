"""Rewrites of a traced graph: fusions, lower precisions, and the layouts that runtimes prefer."""
