"""The `exportgate` command."""

from exportgate.cli.commands import main

__all__ = ["main"]
