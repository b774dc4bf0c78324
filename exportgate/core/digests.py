"""Digests of files, values and code."""

import ast
import hashlib
import json
from functools import cache
from itertools import takewhile
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def value_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def code_digest(*files: Path) -> str:
    """A digest of Python files and of all that they import from exportgate or from beside themselves, at any depth.

    A module's data counts as part of it: for NAME.py, data/NAME.toml and the files in data/NAME/.
    """
    seen: dict[Path, str] = {}
    waiting = list(files)
    while waiting:
        if (file := waiting.pop().resolve()) not in seen:
            seen[file], imported = _source(file)
            waiting += imported
    return value_digest(sorted(seen.values()))


@cache
def _source(file: Path) -> tuple[str, list[Path]]:
    """A file's digest, which comments and layout do not change, and the files that it imports."""
    tree = ast.parse(file.read_bytes())
    # A file's own code is its package, or else what lies in its folder. Libraries count by their versions.
    packages = list(takewhile(lambda folder: (folder / "__init__.py").is_file(), file.parents))
    top, stems = file.parents[len(packages)], list[Path]()
    for node in (node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)):
        module, level = (node.module or "", node.level) if isinstance(node, ast.ImportFrom) else ("", 0)
        for name in (module, *(f"{module}.{alias.name}".lstrip(".") for alias in node.names)):
            parts = name.split(".")
            if level:
                stems.append(file.parents[level - 1].joinpath(*parts))
            elif parts[0] == "exportgate":
                # A checkout keeps exporters/ beside the package, and a wheel inside it.
                stems += [
                    _PACKAGE.joinpath(*parts[1:]),
                    *[_PACKAGE.parent.joinpath(*parts[1:])] * ("exporters" in parts),
                ]
            elif name and (parts[0] == packages[-1].name if packages else top.name != "site-packages"):
                stems.append(top.joinpath(*parts))
    found = (path for stem in stems for path in (stem.with_name(f"{stem.name}.py"), stem / "__init__.py"))
    return value_digest([ast.dump(tree), _data_digests(file)]), [path for path in found if path.is_file()]


def _data_digests(module: Path) -> dict[str, str]:
    """Return the digest of each of a module's data files, by its name."""
    data = module.parent / "data"
    files = [data / f"{module.stem}.toml", *(data / module.stem).glob("[!.]*")]
    return {file.name: file_digest(file) for file in files if file.is_file()}
