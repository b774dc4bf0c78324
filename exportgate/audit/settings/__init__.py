"""What the files beside a graph do, in a form that can be compared. docs/settings.md describes it."""

from exportgate.audit.settings.generation_settings import end_tokens

__all__ = ["end_tokens"]
