"""Text files as people save them."""

import codecs
from pathlib import Path

from exportgate.errors import GateError


def read_text(path: Path) -> str:
    """The text of a UTF-8 or UTF-16 file, without its byte-order mark and with plain line ends."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise GateError(f"Cannot read {path}: {error.strerror}.") from None
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise GateError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None
