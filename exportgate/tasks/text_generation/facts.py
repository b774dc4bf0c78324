"""What the source says of itself, from which probes are made and by which signatures are judged."""

from dataclasses import dataclass

from exportgate.sources.checkpoint import Checkpoint

Tokens = list[int]


@dataclass(frozen=True)
class Facts:
    vocabulary: int
    max_length: int | None
    layers: int
    parameters: int
    tied_parameters: int
    all_parameters: int
    matrix_sizes: list[int]
    pad_id: int
    stop_ids: Tokens
    special_ids: Tokens
    # Where the config changes behaviour: the length, and "window" or "RoPE switch".
    boundaries: list[tuple[int, str]]
    # Heads and width of each cached tensor, by names such as "0.key". Empty for a model with no such cache.
    cache: dict[str, tuple[int, int]]
    # Whether it carries anything from step to step. A recurrent model does, with no keys and values.
    incremental: bool
    passage: Tokens
    scripts: list[Tokens]
    prompts: list[Tokens]
    inputs: list[Tokens]
    notes: list[str]
    # Where the source is now. This is not stored.
    checkpoint: Checkpoint | None = None

    labels = ()
