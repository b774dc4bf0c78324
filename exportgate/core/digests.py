"""Digests of files, values and code."""

import ast
import hashlib
import json
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]


def file_digest(path: Path) -> str:
    """Return the SHA-256 of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def value_digest(value: object) -> str:
    """Return a short digest of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def code_digest(*files: Path) -> str:
    """Return a digest of Python files, and of all that they import from exportgate or from beside themselves.

    A module's data counts as part of it: for NAME.py, data/NAME.toml and the files in data/NAME/. Libraries are left
    out, and count by their versions.
    """
    digests: dict[Path, str] = {}
    waiting = list(files)
    while waiting:
        file = waiting.pop().resolve()
        if file not in digests:
            digests[file], imported = _read_module(file)
            waiting += imported
    return value_digest(sorted(digests.values()))


@cache
def _read_module(file: Path) -> tuple[str, list[Path]]:
    """Return a module's digest, and the files that it imports."""
    text = file.read_bytes()
    tree = ast.parse(text)
    # A comment in the user's backend must not export everything again. Dumping all our own syntax would take seconds.
    code = hashlib.sha256(text).hexdigest() if file.is_relative_to(_PACKAGE) else ast.dump(tree)
    imported = []
    for name, level in _imported_names(tree.body):
        for stem in _places_of(name, level, file):
            imported += [path for path in (stem.with_name(f"{stem.name}.py"), stem / "__init__.py") if path.is_file()]
    return value_digest([code, _data_digests(file)]), imported


def _imported_names(statements: Iterable[ast.AST]) -> Iterator[tuple[str, int]]:
    """Yield each dotted name that may be an imported module, with the number of dots before it."""
    for statement in statements:
        if isinstance(statement, ast.Import):
            yield from ((alias.name, 0) for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            module = statement.module or ""
            yield module, statement.level
            yield from ((f"{module}.{alias.name}".lstrip("."), statement.level) for alias in statement.names)
        else:
            # An import may be inside a function or a branch, but never inside an expression.
            children = ast.iter_child_nodes(statement)
            yield from _imported_names(child for child in children if not isinstance(child, ast.expr))


def _places_of(name: str, level: int, importer: Path) -> list[Path]:
    """Return where a module may lie, without its suffix, if it is ours or is the importer's own."""
    parts = name.split(".")
    if level:
        return [importer.parents[level - 1].joinpath(*parts)]
    if parts[:2] == ["exportgate", "exporters"]:
        # A checkout keeps exporters/ beside the package, and a wheel inside it.
        return [_PACKAGE.joinpath(*parts[1:]), _PACKAGE.parent.joinpath(*parts[1:])]
    if parts[0] == "exportgate":
        return [_PACKAGE.joinpath(*parts[1:])]
    # A file's own code is its package, or else what lies in its folder.
    root, package = _root_of(importer.parent)
    is_own = parts[0] == package if package else root.name != "site-packages"
    return [root.joinpath(*parts)] if is_own else []


@cache
def _root_of(folder: Path) -> tuple[Path, str | None]:
    """Return the folder that a folder's outermost package lies in, and that package's name if there is one."""
    package = None
    while (folder / "__init__.py").is_file():
        package, folder = folder.name, folder.parent
    return folder, package


def _data_digests(module: Path) -> dict[str, str]:
    """Return the digest of each of a module's data files, by its name."""
    data = module.parent / "data"
    files = [data / f"{module.stem}.toml", *(data / module.stem).glob("[!.]*")]
    return {file.name: file_digest(file) for file in files if file.is_file()}
