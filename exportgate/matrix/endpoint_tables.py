"""Reads the `[models.NAME.endpoints.NAME]` tables, and `--endpoint`. Each describes a running server."""

import re
from collections.abc import Collection, Mapping
from urllib.parse import urlsplit

from exportgate.core.precision import PRECISIONS
from exportgate.matrix.schema import Endpoint
from exportgate.matrix.table import Table

# The keys of an endpoint beside its `url`. Each is also an option, with - for _.
ENDPOINT_KEYS = ("served_name", "api_key_env", "precision")

# People copy the address of one call where the API's base is meant.
_ONE_CALL = re.compile(r"/(chat/completions|completions|embeddings|models)$")
# Many keys are valid names of variables too, but they have small letters among capitals or digits, and are long.
_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]*|[a-z_]+|\w{1,16}", re.ASCII)
_EXAMPLE = "http://127.0.0.1:8080/v1"


def read_endpoints(model: Table, taken: Collection[str]) -> list[Endpoint]:
    """Return a model's servers. None may have one of the `taken` names, which are those of its other targets."""
    endpoints = []
    for name, table in model.folder_tables("endpoints"):
        if name.lower() in map(str.lower, taken):
            raise table.error(f"{name!r} is the name of another target. Give this endpoint another name.")
        endpoints.append(_read_endpoint(name, table))
    return endpoints


def endpoint_from_options(url: str, options: Mapping[str, str | None]) -> Endpoint:
    """Return the server that `--endpoint` names. `options` has the value of each of ENDPOINT_KEYS."""
    return _read_endpoint("endpoint", Table({"url": url, **options}, "--endpoint"))


def _read_endpoint(name: str, table: Table) -> Endpoint:
    if "api_key" in table.values:
        raise table.error("a key does not belong in this file. Put it in a variable, and name that in api_key_env.")
    table.allow("url", *ENDPOINT_KEYS)
    api_key_env = table.get("api_key_env", str)
    # Neither message repeats the value, which may be a key.
    if api_key_env is not None and not _VARIABLE.fullmatch(api_key_env):
        raise table.error("api_key_env takes the name of a variable, such as PROD_KEY, and not the key itself.")
    return Endpoint(
        name=name,
        url=_read_url(table),
        served_name=table.get("served_name", str),
        api_key_env=api_key_env,
        precision=table.get("precision", str, PRECISIONS),
    )


def _read_url(table: Table) -> str:
    """Return the API's base, with no slash at its end. No message repeats the URL, which may hold a secret."""
    text = table.text("url").strip()
    malformed = table.error(f"the URL must have http:// or https://, a host and any port, as {_EXAMPLE} has.")
    try:
        parts = urlsplit(text)
        port = parts.port
    except ValueError:
        raise malformed from None
    if parts.scheme not in ("http", "https") or not parts.hostname or port == 0 or re.search(r"[\x00-\x20]", text):
        raise malformed
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise table.error(
            "the URL has a user, a password or a query, and the terminal shows the URL. Remove that. "
            "For a key, name its variable with api_key_env or --api-key-env."
        )
    return f"{parts.scheme}://{parts.netloc}{_ONE_CALL.sub('', parts.path.rstrip('/'))}"
