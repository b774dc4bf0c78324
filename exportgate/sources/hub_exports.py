"""Exports on the Hugging Face hub: their addresses, the list of a repository's files, and fetching some of them."""

import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

from exportgate.core.errors import GateError, MatrixError, suggest
from exportgate.sources.free_space import require_disk
from exportgate.sources.hub import fetch_file, require_cache_space
from exportgate.sources.hub_listing import Listing as Listing
from exportgate.sources.hub_listing import list_revision
from exportgate.sources.variants import is_graph, is_pattern

SCHEME = "hf://"
_ADDRESS = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    # The hub's own refs have slashes in them. Any other revision must write a slash as %2F.
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?"
    r"(?:/(?P<path>.*))?",
    re.ASCII,
)


@dataclass(frozen=True)
class Address:
    """A place on the hub, written as hf://OWNER/REPO[@REVISION]/PATH."""

    repo: str
    revision: str | None = None
    # A graph, a pattern of graphs, or a folder.
    path: str = ""

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Return the address that a text spells. Its path must stay inside the repository."""
        match = _ADDRESS.fullmatch(text.removeprefix(SCHEME))
        if not match:
            raise _not_an_address(text)
        parts = [part for part in (match["path"] or "").split("/") if part not in ("", ".")]
        if ".." in parts or any(is_pattern(folder) for folder in parts[:-1]):
            raise _not_an_address(text)
        revision = unquote(match["revision"]) if match["revision"] else None
        return cls(match["repo"], revision, "/".join(parts))

    @property
    def names_one_graph(self) -> bool:
        """Whether the path is one graph's file, as opposed to a folder or a pattern."""
        return is_graph(self.path) and not is_pattern(self.path)

    def __str__(self) -> str:
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        return f"{SCHEME}{self.repo}{revision}/{self.path}".rstrip("/")


def _not_an_address(text: str) -> MatrixError:
    return MatrixError(
        f"{text} is not an address on the hub. Write hf://OWNER/REPO[@REVISION]/FILE, "
        "where FILE is a graph, a folder, or a pattern such as onnx/*.onnx."
    )


def list_files(address: Address) -> Listing:
    """Return all the files of the revision that an address lies in."""
    return list_revision(address.repo, address.revision, "repository")


def not_there(address: Address, listing: Listing) -> GateError:
    """Return the error to raise when the listing has no graph at the address."""
    if listing["partial"]:
        # The graph may exist, and only not be cached.
        return GateError(listing["unreached"])
    graphs = [name for name in listing["sizes"] if is_graph(name)]
    cure = suggest(address.path, graphs) if graphs else "The repository has none at all; name one that has."
    return GateError(f"There is no ONNX graph (.onnx), OpenVINO IR (.xml) or GGUF file at {address}. {cure}")


def copy_files(address: Address, commit: str, sizes: Mapping[str, int], folder: Path) -> None:
    """Download the files that `sizes` names, and copy them into `folder`.

    The hub's cache cannot serve in its place: it holds links to blobs, which onnx refuses as a graph's weight files.
    """
    import huggingface_hub

    bytes_to_download = 0
    for name, size in sizes.items():
        if not huggingface_hub.try_to_load_from_cache(address.repo, name, revision=commit):
            bytes_to_download += size
    require_cache_space(address.repo, bytes_to_download)
    require_disk(folder, sum(sizes.values()), f"A copy of {address}", "Run `exportgate gc`, or choose another --store.")
    for name in sizes:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(fetch_file(address.repo, commit, name), folder / name)
