"""`exportgate init`: a first matrix and a CI workflow."""

import json
from collections.abc import Iterator
from importlib import metadata, resources
from pathlib import Path
from string import Template
from urllib.parse import urlsplit

from exportgate.core.project import MATRIX, find_matrix
from exportgate.matrix.registry import builtin_target

_FILES = {MATRIX: "models.toml", ".github/workflows/exportgate.yml": "workflow.yml"}


def init(folder: Path) -> Iterator[str]:
    """It starts with the backends that are installed, so that the first run passes."""
    extras = [name for name in ("onnx", "openvino") if not builtin_target(name).obstacle()]
    targets = extras or ["safetensors"]
    values = {"targets": json.dumps(targets), "requirement": _requirement(extras)}
    for name, template in _FILES.items():
        text = Template((resources.files("exportgate") / "templates" / template).read_text("utf-8"))
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            with (folder / name).open("x", encoding="utf-8") as file:
                file.write(text.safe_substitute(values))
            yield f"Wrote {name}"
        except FileExistsError:
            yield f"Left {name} as it is"
    if find_matrix([], folder):
        yield "Now run: pytest"
    else:
        yield f"That {MATRIX} has no [exportgate] table. Keep the matrix in another file, and run: pytest --matrix=FILE"


def _requirement(extras: list[str]) -> str:
    """Where this copy came from, if CI can fetch that. A bare name could install a stranger's package."""
    origin = json.loads(metadata.distribution("exportgate").read_text("direct_url.json") or "{}")
    name, url = "exportgate" + f"[{','.join(extras)}]" * bool(extras), urlsplit(origin.get("url", ""))
    if not origin:
        return f"{name}=={metadata.version('exportgate')}"
    if "vcs_info" in origin and url.scheme == "https":
        return f"{name} @ git+https://{url.netloc.rpartition('@')[2]}{url.path}@{origin['vcs_info']['commit_id']}"
    return f"{name} @ git+https://REPLACE-WITH-THE-ADDRESS-OF-EXPORTGATE"
