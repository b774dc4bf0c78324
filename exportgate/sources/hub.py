"""Fetching a checkpoint from the Hugging Face hub. This runs in a worker."""

from dataclasses import dataclass
from pathlib import Path

from exportgate.core.errors import GateError, summarise
from exportgate.sources.checkpoint import ADAPTER_CONFIG, needed_files
from exportgate.sources.free_space import require_disk


@dataclass(frozen=True)
class Snapshot:
    commit: str
    files: tuple[str, ...]
    # The files that are not in the hub's cache yet, with their sizes in bytes.
    absent: dict[str, int]


def plan(repo: str, revision: str | None, code: bool) -> Snapshot | Path:
    """What a revision consists of, or, where the hub cannot be asked, the folder of a cached copy."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        info = hub.model_info(repo, revision=revision, files_metadata=True, timeout=30)
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
        raise explained(repo, revision, error) from None
    except Exception as error:
        for name in ("config.json", ADAPTER_CONFIG):
            if isinstance(config := hub.try_to_load_from_cache(repo, name, revision=revision), str):
                return Path(config).parent
        raise explained(repo, revision, error) from None
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
    files = needed_files(sizes, code)
    cached = {name for name in files if isinstance(hub.try_to_load_from_cache(repo, name, revision=info.sha), str)}
    absent = {name: sizes[name] for name in files if name not in cached}
    require_cache_space(repo, sum(absent.values()))
    return Snapshot(str(info.sha), tuple(files), absent)


def require_cache_space(repo: str, needed: int) -> None:
    import huggingface_hub as hub

    cure = "Free some space, or set HF_HOME to a folder on a larger disk."
    require_disk(Path(hub.constants.HF_HUB_CACHE), needed, f"Downloading {repo}", cure)


def download(repo: str, revision: str | None, files: tuple[str, ...]) -> Path:
    """Asks for the revision by its name, not its commit, so that the cache can answer to that name offline."""
    import huggingface_hub as hub

    try:
        return Path(hub.snapshot_download(repo, revision=revision, allow_patterns=list(files)))
    except Exception as error:
        raise explained(repo, revision, error) from None


def explained(
    repo: str, revision: str | None, error: BaseException, sought: str = "folder", file: str = ""
) -> GateError:
    """`sought` is what a refusal may mean that there is none of."""
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        advice = f"it is gated. Accept its terms at https://huggingface.co/{repo}, then run `hf auth login`."
    elif isinstance(error, errors.RevisionNotFoundError):
        advice = f"it has no revision {revision!r}. Use a branch, tag or commit that exists."
    elif isinstance(error, errors.OfflineModeIsEnabled):
        advice = "it is not cached, and HF_HUB_OFFLINE is set. Unset that for one run, or give a local folder."
    elif status in (401, 403, 404):
        advice = (
            f"{'it is withheld, or ' * bool(file)}there is no such {sought}, and the hub answers {status}. "
            "Check the spelling and the revision; "
            "for a private or gated model, run `hf auth login` or set HF_TOKEN."
        )
    else:
        advice = f"{summarise(error, 200)}. Check the connection and the free disk space, or give a local folder."
    return GateError(f"Cannot fetch {file and f'{file} of '}{repo}: {advice}")
