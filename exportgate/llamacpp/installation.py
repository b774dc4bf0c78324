"""Where `exportgate setup llama.cpp` puts llama.cpp, and whether it is there. Nothing here loads it."""

import sys
from pathlib import Path

from exportgate.core import libraries
from exportgate.core.digests import file_digest, value_digest
from exportgate.core.errors import GateError
from exportgate.core.libraries import LLAMA_CPP

# The folder with our side of the build.
BRIDGE_SOURCES = Path(__file__).parent
BRIDGE_DIGEST_FILE = "bridge-digest"
LIBRARY_FOLDER = "lib"
CONVERTER_FOLDER = "converter"


def folder() -> Path:
    """Return the installation's folder, which may not exist."""
    return libraries.own_folder(LLAMA_CPP)


def bridge_digest() -> str:
    """Return a digest of this release's bridge, which an installation must have been built from."""
    return value_digest([file_digest(BRIDGE_SOURCES / name) for name in ("bridge.cpp", "CMakeLists.txt")])


def obstacle() -> str | None:
    """Return the sentences that say why llama.cpp cannot be used and what to do, or None if it can."""
    if missing := libraries.advice("A GGUF file", [LLAMA_CPP], extra=None):
        return missing
    if (folder() / BRIDGE_DIGEST_FILE).read_text(encoding="utf-8") != bridge_digest():
        return f"llama.cpp was set up by another release of exportgate. Run `exportgate setup {LLAMA_CPP}` again."
    return None


def bridge_file() -> Path:
    """Return the compiled bridge."""
    _require_installation()
    return folder() / LIBRARY_FOLDER / ("libbridge.dylib" if sys.platform == "darwin" else "libbridge.so")


def make_converter_importable() -> None:
    """Let `conversion` and `gguf` be imported from the installation. PyPI's `gguf` does not fit its converter."""
    _require_installation()
    converter = folder() / CONVERTER_FOLDER
    if str(converter) not in sys.path:
        # The converter looks for its stock vocabularies in the first folder of the path.
        sys.path[:0] = [str(converter), str(converter / "gguf-py")]


def _require_installation() -> None:
    if missing := obstacle():
        raise GateError(missing)
