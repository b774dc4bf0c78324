"""Reads `workload`, the request that is timed."""

from exportgate.matrix.table import Table

# Anything larger is a mistake, which would otherwise show only when memory ran out.
_LARGEST = {"batch": 4096, "prompt_tokens": 131_072, "new_tokens": 131_072, "threads": 1024}
_MOST_TOKENS = 2**20


def read_workload(*parents: Table) -> dict[str, int]:
    """Return the fields of a Workload that these tables set. Later tables override earlier ones."""
    values: dict[str, int] = {}
    for parent in parents:
        table = parent.table("workload")
        table.allow(*_LARGEST)
        for key in table.values:
            values[key] = table.count(key, _LARGEST[key]) or 1
        if values.get("batch", 1) * values.get("prompt_tokens", 1) > _MOST_TOKENS:
            raise table.error(f"batch times prompt_tokens is over {_MOST_TOKENS:,}, which is the limit. Lower one.")
        if values.get("new_tokens") == 1:
            raise table.error("new_tokens must be at least 2, since the first comes with the prompt.")
    return values
