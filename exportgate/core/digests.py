"""Digests of files, values and code."""

import ast
import hashlib
import json
from functools import cache
from importlib.util import find_spec
from pathlib import Path

# The parts of the package that decide what is computed or written. The rest only arranges the work.
_FOLLOWED = (
    "exportgate.graphs.",
    "exportgate.sources.",
    "exportgate.tasks.",
    "exportgate.parity.",
    "exportgate.targets.",
)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def value_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def code_digest(*files: Path) -> str:
    """A digest of Python files and of every module of ours that they import, wherever those are installed."""
    seen: dict[Path, str] = {}
    waiting = list(files)
    while waiting:
        if (file := waiting.pop()) not in seen:
            seen[file], imported = _source(file)
            waiting += imported
    return value_digest(sorted(seen.values()))


def module_file(name: str) -> Path:
    spec = find_spec(name)
    assert spec is not None
    return Path(str(spec.origin))


@cache
def _source(file: Path) -> tuple[str, list[Path]]:
    """A file's digest, which comments and layout do not change, and the modules that it imports."""
    tree = ast.parse(file.read_bytes())
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("exportgate."):
            assert node.module is not None
            package = module_file(node.module).name == "__init__.py"
            names += [f"{node.module}.{alias.name}" for alias in node.names] if package else [node.module]
    followed = [name for name in names if name.startswith(_FOLLOWED) and find_spec(name)]
    return value_digest(ast.dump(tree)), [module_file(name) for name in followed]
