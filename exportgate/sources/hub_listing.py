"""Lists the files of a revision on the Hugging Face hub, and decides when the cache may stand in for the hub."""

import re
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, TypedDict
from urllib.parse import quote

import msgspec

from exportgate.core.errors import GateError
from exportgate.core.files import write_json
from exportgate.sources.hub_errors import explain_hub_error, http_status, is_transient
from exportgate.sources.licences import licence_of

# The start of the note on a cached copy that may be out of date, and that the user did not ask for.
UNREACHED = "the hub was not reached"
_COMMIT = re.compile(r"[0-9a-f]{40}")
_TIMEOUT_SECONDS = 30
# A machine with no network waits through these for each model, so they are fewer than for a busy hub.
_CONNECTION_RETRIES = 2


class Listing(TypedDict):
    """The files of one revision. It holds plain values, since xdist sends it to its workers."""

    commit: str
    # The size of each file in bytes, by name.
    sizes: dict[str, int]
    # The error that the hub gave, if this listing comes from the cache.
    unreached: str | None
    # Whether `sizes` has only the files that are cached.
    partial: bool
    # Notes for the terminal's report, on what may be out of date or missing.
    notes: list[str]


class _SavedListing(msgspec.Struct):
    """A listing as it is kept on disk, for runs that cannot reach the hub."""

    commit: str
    sizes: dict[str, int]
    licence: str | None = None


@dataclass(frozen=True)
class _CachedRevision:
    """What this machine knows of a revision without the hub. The fields are those of `Listing`."""

    commit: str
    sizes: dict[str, int]
    partial: bool


def list_revision(repo: str, revision: str | None, sought: str) -> Listing:
    """Return the files of a revision, from the hub or else from the cache. An error calls the repository a `sought`."""
    try:
        info = _request_model_info(repo, revision)
        commit = info["sha"]
        sizes = {file["rfilename"]: file.get("size") or 0 for file in info.get("siblings") or []}
    except Exception as error:
        problem = explain_hub_error(repo, revision, error, sought)
        cached = _cached_revision(repo, revision) if _may_use_cache(error, revision) else None
        if cached is None:
            raise problem from None
        return _listing_from_cache(repo, revision, cached, error, problem)
    # The listing is saved for offline runs. The hub's cache knows only the files that were fetched, so by that alone a
    # missing file would go unnoticed.
    with suppress(OSError):
        licence = licence_of(info.get("cardData"))
        for name in (revision, commit):
            write_json(_saved_listing_file(repo, name), {"commit": commit, "sizes": sizes, "licence": licence})
    return Listing(commit=commit, sizes=sizes, unreached=None, partial=False, notes=[])


def stated_licence(repo: str, commit: str) -> str | None:
    """Return the licence that the hub gave when this commit was listed, if any."""
    saved = _read_saved_listing(_saved_listing_file(repo, commit))
    return saved.licence if saved else None


def is_commit(revision: str | None) -> bool:
    """Return whether a revision is a whole commit hash, as opposed to a branch or a tag."""
    return bool(_COMMIT.fullmatch(revision or ""))


def short_commit(commit: str) -> str:
    """Return the start of a commit hash, as messages show it."""
    return commit[:10]


def cache_of(repo: str) -> Path:
    """Return the repository's folder in the hub's cache."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}").expanduser().resolve()


def _request_model_info(repo: str, revision: str | None) -> Any:
    """Return the JSON that huggingface_hub's `model_info` asks for. That tries only once, and this retries."""
    from huggingface_hub import constants, errors

    utils: Any = import_module("huggingface_hub.utils")
    utils.validate_repo_id(repo)
    url = f"{constants.ENDPOINT}/api/models/{repo}"
    if revision:
        url += f"/revision/{quote(revision, safe='')}"
    request = {"headers": utils.build_hf_headers(), "params": {"blobs": True}, "timeout": _TIMEOUT_SECONDS}
    try:
        # This retries on a busy hub's statuses, and not on a failure to connect.
        response = utils.http_backoff("GET", url, retry_on_exceptions=(), **request)
    except (errors.HfHubHTTPError, errors.OfflineModeIsEnabled):
        raise
    except Exception:
        response = utils.http_backoff("GET", url, max_retries=_CONNECTION_RETRIES, **request)
    utils.hf_raise_for_status(response)
    return response.json()


def _may_use_cache(error: Exception, revision: str | None) -> bool:
    """Return whether the cache may stand in after this failure.

    huggingface_hub takes the cache after any failure. Here it stands in only if no response came, or if the hub is
    busy and the revision is a commit. Otherwise an old copy could be taken for a branch's current weights.
    """
    status = http_status(error)
    if not status:
        return True
    return is_commit(revision) and is_transient(status)


def _listing_from_cache(
    repo: str, revision: str | None, cached: _CachedRevision, error: Exception, problem: GateError
) -> Listing:
    """Return the cached revision as a listing, with notes on what may be out of date or missing."""
    from huggingface_hub import errors

    notes = []
    if not is_commit(revision):
        why = "HF_HUB_OFFLINE is set" if isinstance(error, errors.OfflineModeIsEnabled) else UNREACHED
        notes.append(f"{why}, so {repo} is the cached commit {short_commit(cached.commit)}")
    if cached.partial:
        notes.append("files that are not cached not checked")
    return Listing(
        commit=cached.commit, sizes=cached.sizes, unreached=str(problem), partial=cached.partial, notes=notes
    )


def _cached_revision(repo: str, revision: str | None) -> _CachedRevision | None:
    """Return the newest commit of a revision that exportgate or another tool, such as `hf download`, has seen."""
    ref = cache_of(repo) / "refs" / (revision or "main")
    # A revision that is a commit has no ref.
    commit = ref.read_text(errors="replace").strip() if ref.is_file() else ref.name
    saved_file = _saved_listing_file(repo, revision)
    if not _is_up_to_date(saved_file, ref):
        saved_file = _saved_listing_file(repo, commit)
    saved = _read_saved_listing(saved_file)
    if saved:
        return _CachedRevision(saved.commit, saved.sizes, partial=False)

    snapshot = cache_of(repo) / "snapshots" / commit
    sizes = {}
    for file in snapshot.rglob("*"):
        if file.is_file():
            sizes[file.relative_to(snapshot).as_posix()] = file.stat().st_size
    if sizes and is_commit(commit):
        return _CachedRevision(commit, sizes, partial=True)
    return None


def _is_up_to_date(saved_file: Path, ref: Path) -> bool:
    """Return whether a listing was saved, and no other tool has moved the revision's ref since."""
    if not saved_file.is_file():
        return False
    return not ref.is_file() or saved_file.stat().st_mtime >= ref.stat().st_mtime


def _saved_listing_file(repo: str, revision: str | None) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE, "exportgate", repo, f"{quote(revision or 'main', safe='')}.json")


def _read_saved_listing(file: Path) -> _SavedListing | None:
    try:
        return msgspec.json.decode(file.read_bytes(), type=_SavedListing)
    except (OSError, RecursionError, msgspec.DecodeError):
        return None
