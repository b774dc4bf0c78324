"""Sizes and counts, as people write them."""


def size_in_words(size: float) -> str:
    """Return a number of bytes in the unit that suits it, such as "412 kB", "25.7 MB" or "13.2 GB"."""
    if size < 1e3:
        return f"{size:.0f} bytes"
    if size < 1e6:
        return f"{size / 1e3:,.0f} kB"
    if size < 1e10:
        return f"{size / 1e6:,.1f} MB"
    return f"{size / 1e9:,.1f} GB"


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 check" or "1,200 checks"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
