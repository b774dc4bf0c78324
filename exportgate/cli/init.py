"""`exportgate init`: a first matrix and a CI workflow."""

import json
from collections.abc import Iterator, Mapping
from importlib import metadata, resources
from pathlib import Path
from string import Template
from urllib.parse import urlsplit

from exportgate.core import libraries
from exportgate.core.project import MATRIX, find_matrix
from exportgate.matrix.registry import builtin_target

# Each file that is written, with the name of its template.
_TEMPLATES = {MATRIX: "models.toml", ".github/workflows/exportgate.yml": "workflow.yml"}
_PLACEHOLDER = "REPLACE-WITH-THE-ADDRESS-OF-EXPORTGATE"


def init(folder: Path) -> Iterator[str]:
    """Write the files that a folder lacks, and yield a line about each.

    The matrix starts with the backends that are installed, so that the first run passes.
    """
    # Each of these is the name of a target, and of the extra that installs it.
    installed = [name for name in ("onnx", "openvino") if not builtin_target(name).obstacle()]
    values = {
        "targets": json.dumps(installed or ["safetensors"]),
        "requirement": _requirement([*installed, *(name for name in ("peft", "timm") if libraries.version(name))]),
        "torch": next(each for each in metadata.requires("exportgate") or () if each.startswith("torch")),
    }
    for name, template in _TEMPLATES.items():
        text = _filled_in(template, values)
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with path.open("x", encoding="utf-8") as file:
                file.write(text)
        except FileExistsError:
            yield f"Left {name} as it is"
        else:
            yield f"Wrote {name}"
            if _PLACEHOLDER in text:
                yield "Set EXPORTGATE in that file before you push: CI cannot fetch this copy of exportgate."
    if find_matrix([], folder):
        yield "Now run: pytest"
    else:
        yield f"That {MATRIX} has no [exportgate] table. Keep the matrix in another file, and run: pytest --matrix=FILE"


def _filled_in(template: str, values: Mapping[str, str]) -> str:
    text = (resources.files("exportgate") / "templates" / template).read_text("utf-8")
    # The workflow has dollar signs of its own, which must stay.
    return Template(text).safe_substitute(values)


def _requirement(extras: list[str]) -> str:
    """Return what CI is to install: this copy's origin, if CI can fetch that.

    A bare name could install a stranger's package, so a copy from a folder gets a placeholder.
    """
    name = f"exportgate[{','.join(extras)}]" if extras else "exportgate"
    # pip writes this file for anything that it did not take from an index.
    origin = json.loads(metadata.distribution("exportgate").read_text("direct_url.json") or "{}")
    if not origin:
        return f"{name}=={metadata.version('exportgate')}"
    url = urlsplit(origin.get("url", ""))
    if "vcs_info" in origin and url.scheme == "https":
        host_without_password = url.netloc.rpartition("@")[2]
        return f"{name} @ git+https://{host_without_password}{url.path}@{origin['vcs_info']['commit_id']}"
    return f"{name} @ git+https://{_PLACEHOLDER}"
