"""A cell at work: the handles behind the fixtures, and the order in which their workers run."""
