"""Exports on the Hugging Face hub: their addresses, the list of a repository's files, and fetching some of them."""

import json
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict
from urllib.parse import quote, unquote

from exportgate.core.errors import GateError, MatrixError, suggest
from exportgate.core.files import write_json
from exportgate.sources.free_space import require_disk
from exportgate.sources.hub import explained, require_cache_space
from exportgate.sources.variants import is_graph, is_pattern

SCHEME = "hf://"
_ADDRESS = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(.*))?", re.ASCII)


@dataclass(frozen=True)
class Address:
    repo: str
    revision: str | None = None
    # A graph, a pattern of graphs, or a folder.
    path: str = ""

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = _ADDRESS.fullmatch(text.removeprefix(SCHEME))
        parts = [part for part in (match[3] or "").split("/") if part not in ("", ".")] if match else []
        if not match or ".." in parts or any(map(is_pattern, parts[:-1])):
            raise MatrixError(
                f"{text} is not an address on the hub. Write hf://OWNER/REPO[@REVISION]/FILE, "
                "where FILE is a graph, a folder, or a pattern such as onnx/*.onnx."
            )
        return cls(match[1], match[2] and unquote(match[2]), "/".join(parts))

    @property
    def names_one_graph(self) -> bool:
        return is_graph(self.path) and not is_pattern(self.path)

    def __str__(self) -> str:
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        return f"{SCHEME}{self.repo}{revision}/{self.path}".rstrip("/")


class Listing(TypedDict):
    """Plain values, since xdist sends it to its workers."""

    commit: str
    sizes: dict[str, int]
    # Why the hub could not be asked, if so, and whether the names are then only of the files that are cached.
    unreached: str | None
    partial: bool


def list_files(address: Address) -> Listing:
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        info = hub.model_info(address.repo, revision=address.revision, files_metadata=True, timeout=30)
    except Exception as error:
        problem = explained(address.repo, address.revision, error, "repository")
        final = isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
        if not final and (cached := _cached_listing(address, str(problem))):
            return cached
        raise problem from None
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
    # The hub's cache knows only the files that were fetched, so offline a variant would go missing without a word.
    with suppress(OSError):
        for revision in (address.revision, info.sha):
            write_json(_remembered(address.repo, revision), {"commit": info.sha, "sizes": sizes})
    return Listing(commit=str(info.sha), sizes=sizes, unreached=None, partial=False)


def not_there(address: Address, listing: Listing) -> GateError:
    if listing["partial"]:
        return GateError(listing["unreached"])
    graphs = list(filter(is_graph, listing["sizes"]))
    cure = suggest(address.path, graphs) if graphs else "The repository has none at all; name one that has."
    return GateError(f"There is no ONNX graph (.onnx) and no OpenVINO IR (.xml) at {address}. {cure}")


def copy_files(address: Address, commit: str, sizes: Mapping[str, int], folder: Path) -> None:
    """Through the hub's cache. That holds links to blobs, which onnx refuses as a graph's weight files."""
    import huggingface_hub as hub

    absent = [name for name in sizes if not hub.try_to_load_from_cache(address.repo, name, revision=commit)]
    require_cache_space(address.repo, sum(sizes[name] for name in absent))
    require_disk(folder, sum(sizes.values()), f"A copy of {address}", "Run `exportgate gc`, or choose another --store.")
    for name in sizes:
        try:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(hub.hf_hub_download(address.repo, name, revision=commit), folder / name)
        except Exception as error:
            raise explained(address.repo, address.revision, error, "file", name) from None


def _remembered(repo: str, revision: str | None) -> Path:
    import huggingface_hub as hub

    return Path(hub.constants.HF_ASSETS_CACHE, "exportgate", repo, f"{quote(revision or 'main', safe='')}.json")


def _cached_listing(address: Address, why: str) -> Listing | None:
    import huggingface_hub as hub

    with suppress(OSError, ValueError, KeyError, TypeError):
        known = json.loads(_remembered(address.repo, address.revision).read_bytes())
        return Listing(commit=known["commit"], sizes=known["sizes"], unreached=why, partial=False)
    # Another tool, such as `hf download`, may have filled the cache.
    home = Path(hub.constants.HF_HUB_CACHE, f"models--{address.repo.replace('/', '--')}")
    ref = home / "refs" / (address.revision or "main")
    snapshot = home / "snapshots" / (ref.read_text().strip() if ref.is_file() else ref.name)
    sizes = {f.relative_to(snapshot).as_posix(): f.stat().st_size for f in snapshot.rglob("*") if f.is_file()}
    return Listing(commit=snapshot.name, sizes=sizes, unreached=why, partial=True) if sizes else None
