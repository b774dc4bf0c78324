"""The request that is timed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    """The size of the request that is timed, and the threads that serve it."""

    batch: int = 1
    prompt_tokens: int = 128
    new_tokens: int = 32
    # 0 is the machine's cores, up to four.
    threads: int = 0
    # For a model whose encoder reads the prompt: how many tokens the decoder starts with. 0 is its usual start tokens.
    said: int = 0

    def __str__(self) -> str:
        return f"batch {self.batch}, {self.said or self.prompt_tokens} tokens"
