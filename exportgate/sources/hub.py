"""Downloads a checkpoint from the Hugging Face hub into the hub's cache. This runs in a worker."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from exportgate.core.errors import GateError
from exportgate.core.files import write_text
from exportgate.sources.checkpoint import WEIGHT_SUFFIXES, needed_files
from exportgate.sources.free_space import require_disk
from exportgate.sources.hub_errors import explain_hub_error
from exportgate.sources.hub_listing import Listing, cache_of, is_commit, list_revision, short_commit

_16_BITS = re.compile(rb'dtype": *"b?float16"')


@dataclass(frozen=True)
class CheckpointDownload:
    """The files that loading one revision of a repository takes, and which of them are still to be fetched."""

    repo: str
    revision: str | None
    commit: str
    files: tuple[str, ...]
    # The files that are not in the hub's cache yet, with their sizes in bytes.
    absent: dict[str, int]
    # Notes for the terminal's report, if it is a cached copy that the hub has not confirmed.
    notes: tuple[str, ...]
    # About how many parameters it has, by the size of its weights.
    parameters: int = 0


def plan(repo: str, revision: str | None, code: bool) -> CheckpointDownload:
    """Return what must be downloaded to load a revision. Where the hub cannot be asked, all of it must be cached.

    `code` says whether the repository's own code is trusted, and so needed.
    """
    listing = list_revision(repo, revision, "folder")
    commit = listing["commit"]
    sizes = listing["sizes"]
    folder = cache_of(repo) / "snapshots" / commit

    def read(name: str) -> bytes:
        if listing["unreached"] and not (folder / name).is_file():
            raise _not_cached(listing, name)
        return fetch_file(repo, commit, name).read_bytes()

    files = needed_files(sizes, code, read)
    absent = {name: sizes.get(name, 0) for name in files if not (folder / name).is_file()}
    if listing["unreached"]:
        if absent:
            raise _not_cached(listing, min(absent))
        if not any(name.endswith(WEIGHT_SUFFIXES) for name in files):
            raise _not_cached(listing, "weights")
    if not files:
        raise GateError(f"{repo} holds no weights and no config. Give the id of a transformers checkpoint.")
    require_cache_space(repo, sum(absent.values()))
    weight_bytes = sum(sizes.get(name, 0) for name in files if name.endswith(WEIGHT_SUFFIXES))
    # Half as many as bytes is right only for 16 bits. A quarter is never too many.
    has_16_bits = "config.json" in files and bool(_16_BITS.search(read("config.json")))
    parameters = weight_bytes // (2 if has_16_bits else 4)
    return CheckpointDownload(repo, revision, commit, tuple(files), absent, tuple(listing["notes"]), parameters)


def _not_cached(listing: Listing, what: str) -> GateError:
    return GateError(f"{listing['unreached']} The cached commit {short_commit(listing['commit'])} lacks {what}.")


def download(planned: CheckpointDownload, names: Iterable[str] | None = None) -> Path:
    """Fetch the named files, or else all that are absent, and return the folder in the cache that holds them."""
    cache = cache_of(planned.repo)
    for name in planned.absent if names is None else names:
        fetch_file(planned.repo, planned.commit, name)
    if names is None and not is_commit(planned.revision):
        # huggingface_hub writes the same, so that the cache answers to the revision's name offline.
        with suppress(OSError):
            write_text(cache / "refs" / (planned.revision or "main"), planned.commit)
    return cache / "snapshots" / planned.commit


def fetch_file(repo: str, commit: str, name: str) -> Path:
    """Return the path of one file in the hub's cache, downloading it if it is not there.

    It takes a commit because huggingface_hub, asked for a branch and refused, returns whatever that branch once was.
    """
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(repo, name, revision=commit))
    except Exception as error:
        raise explain_hub_error(repo, commit, error, "file", name) from None


def require_cache_space(repo: str, needed: int) -> None:
    """Raise unless the hub's cache has room for `needed` more bytes."""
    cure = "Free some space, or set HF_HOME to a folder on a larger disk."
    require_disk(cache_of(repo).parent, needed, f"Downloading {repo}", cure)
