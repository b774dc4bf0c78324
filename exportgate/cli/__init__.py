"""The `exportgate` command.

commands.py  parses the command line, and hands `run` and `list` to pytest
usage.py     the help of those two
init.py      `exportgate init`
setup.py     `exportgate setup`
gpu_setup.py what `setup gpu` installs
record.py    `exportgate record`
gc.py        `exportgate gc`

The work of `history` and `merge` is in reports/.
"""

from exportgate.cli.commands import main

__all__ = ["main"]
