"""Lays text and tables out to fit a terminal's width. No word or number is broken, and no text is taken for markup."""

import io
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import Literal

from exportgate.core.escaping import one_line
from exportgate.core.private import in_full

# The start of a line of a diagnosis, such as "  pattern:   ".
_LABEL = re.compile(r" +\w+: {2,}| +optimiser: ")
_COMMAND = "exportgate run "
# One word of a shell command, which may have spaces inside quotes.
_ARGUMENT = re.compile(r"""(?:'[^']*'|"[^"]*"|\S)+""")
_CONTINUED = " \\"
_COLUMN_GAP = 2


def wrapped(line: str, width: int) -> list[str]:
    """Return a line as lines that fit a width. The later ones are indented, under the text of a label if it has one."""
    if len(line) <= width:
        return [line]
    if label := _LABEL.match(line):
        if line.startswith(_COMMAND, label.end()):
            return _wrapped_command(label[0], line[label.end() :], width)
        indent = label.end()
    else:
        indent = len(line) - len(line.lstrip(" ")) + 2
    return textwrap.wrap(line, width, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False)


def _wrapped_command(label: str, command: str, width: int) -> list[str]:
    """Return a shell command on several lines, in such a way that it can still be pasted."""
    first, *arguments = _ARGUMENT.findall(command)
    lines = [label + first]
    for argument in arguments:
        if len(f"{lines[-1]} {argument}{_CONTINUED}") <= width:
            lines[-1] += f" {argument}"
        else:
            lines[-1] += _CONTINUED
            lines.append(" " * len(label) + argument)
    return lines


def _column_widths(rows: Sequence[Sequence[str]], width: int) -> list[int]:
    """Return widths that fit, if any do, with none under its column's longest word. rich's own would break words."""
    from rich.cells import cell_len

    columns = list(zip(*rows, strict=True))
    widths = [max(map(cell_len, column)) for column in columns]
    least = [max(map(cell_len, " ".join(column).split()), default=0) for column in columns]
    while sum(widths) + _COLUMN_GAP * (len(widths) - 1) > width and widths != least:
        spare = [now - fewest for now, fewest in zip(widths, least, strict=True)]
        widths[spare.index(max(spare))] -= 1
    return widths


class Screen:
    """Collects what is to be shown. Styles are rich's, such as "bold red"."""

    def __init__(self, width: int, colour: bool) -> None:
        from rich.console import Console

        self.width = width
        self._written = io.StringIO()
        colours: Literal["standard"] | None = "standard" if colour else None
        self._console = Console(file=self._written, width=width, color_system=colours, force_terminal=colour)

    @classmethod
    def for_stdout(cls) -> "Screen":
        """Return a screen that suits this process's own output."""
        return cls(shutil.get_terminal_size().columns, colour=sys.stdout.isatty())

    @property
    def text(self) -> str:
        """All that has been added."""
        return self._written.getvalue()

    def lines(self, lines: Iterable[str], style: str = "") -> None:
        """Add some lines, each wrapped by itself."""
        from rich.text import Text

        for line in lines:
            for part in wrapped(one_line(in_full(line)), self.width):
                self._console.print(Text(part, style), soft_wrap=True)

    def gap(self) -> None:
        """Add a blank line, unless there is one already, or nothing at all."""
        if self.text and not self.text.endswith("\n\n"):
            self._written.write("\n")

    def table(self, rows: Sequence[Sequence[str]], styles: Sequence[str] = ()) -> None:
        """Add a table whose first row is its header. `styles` are those of the later rows."""
        from rich.table import Table
        from rich.text import Text

        if not rows:
            return
        header, *body = [[one_line(text) for text in row] for row in rows]
        table = Table(box=None, pad_edge=False, padding=(0, _COLUMN_GAP // 2), row_styles=styles)
        widths = _column_widths([header, *body], self.width)
        for heading, width in zip(header, widths, strict=True):
            table.add_column(Text(heading), width=width)
        for texts in body:
            table.add_row(*map(Text, texts))
        # A table that cannot fit runs past the edge, which is better than losing a digit.
        self._console.width = max(self.width, sum(widths) + _COLUMN_GAP * len(widths))
        with self._console.capture() as captured:
            self._console.print(table, crop=False)
        self._written.writelines(f"{line.rstrip()}\n" for line in captured.get().splitlines())
