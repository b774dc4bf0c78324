"""Numbers and columns as text."""

from collections.abc import Sequence


def digits(value: float) -> str:
    """Return a number with at least three significant digits, and with no exponent if it is of an everyday size."""
    if 100 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:.3g}"


def in_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return a line for each row of a table, padded so that the columns line up."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        padded = [text.ljust(width) for text, width in zip(row, widths, strict=True)]
        lines.append("  ".join(padded).rstrip())
    return lines
