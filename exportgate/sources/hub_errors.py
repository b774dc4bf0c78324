"""Turns the failures of the Hugging Face hub into errors that say what to do."""

from http import HTTPStatus

from exportgate.core.errors import GateError, summarise

# The hub gives these alike for what does not exist and for what the user may not see.
_REFUSALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)
_IF_LOCAL = "If it is a folder of yours, commit it or fetch it first, and write it with ./ in front. "


def http_status(error: BaseException) -> int | None:
    """Return the status of the response that caused an error, or None if no response came."""
    response = getattr(error, "response", None)
    return getattr(response, "status_code", None)


def is_transient(status: int) -> bool:
    """Return whether a status means that the hub is busy or down, and says nothing of the repository."""
    if status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS):
        return True
    return status >= HTTPStatus.INTERNAL_SERVER_ERROR


def explain_hub_error(repo: str, revision: str | None, error: BaseException, sought: str, file: str = "") -> GateError:
    """Return the error to raise for a failed request. `sought` is a noun for what was asked for, such as "file"."""
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError):
        # It only says that the cache could not stand in. Its cause says why the hub failed.
        error = error.__cause__ or error
    status = http_status(error)
    if isinstance(error, errors.GatedRepoError):
        advice = f"it is gated. Accept its terms at https://huggingface.co/{repo}, then run `hf auth login`."
    elif isinstance(error, errors.RevisionNotFoundError):
        advice = f"it has no revision {revision!r}. Use a branch, tag or commit that exists."
    elif isinstance(error, errors.OfflineModeIsEnabled):
        advice = "it is not cached, and HF_HUB_OFFLINE is set. Unset that for one run, or give a local folder."
    elif status in _REFUSALS:
        withheld = "it is withheld, or " if file else ""
        advice = (
            f"{withheld}there is no such {sought}, and the hub answers {status}. "
            f"{_IF_LOCAL if sought == 'folder' else ''}Check the spelling and the revision; "
            "for a private or gated model, or if your token has expired, run `hf auth login` or set HF_TOKEN."
        )
    elif status and is_transient(status):
        is_rate_limit = status == HTTPStatus.TOO_MANY_REQUESTS
        cause = "too many requests; HF_TOKEN raises the limit" if is_rate_limit else "it is out of service"
        advice = (
            f"after several tries the hub still answers {status} ({cause}). "
            "Try again later, or set HF_HUB_OFFLINE=1 to check the cached copy."
        )
    else:
        advice = f"{summarise(error, 200)}. Check the connection and the free disk space, or give a local folder."
    subject = f"{file} of {repo}" if file else repo
    return GateError(f"Cannot fetch {subject}: {advice}")
