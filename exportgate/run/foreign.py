"""Finds the files of an export made elsewhere, on disk or on the hub."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from exportgate.core.errors import GateError
from exportgate.matrix.exports import GRAPH_STEMS
from exportgate.matrix.schema import Cell, Foreign
from exportgate.models.artifact import Location
from exportgate.pipelines.pipeline import Pipeline
from exportgate.runtimes.base import Loading, Runtime
from exportgate.runtimes.onnxruntime import OnnxRuntime
from exportgate.runtimes.openvino import OpenVino
from exportgate.sources.checkpoint import WEIGHT_SUFFIXES, needed_files
from exportgate.sources.hub_exports import Address, copy_files, list_files, not_there
from exportgate.sources.variants import FORMAT_FOLDERS, is_graph, split_name, with_preprocessing
from exportgate.store.objects import Store
from exportgate.workers.worker import WorkerLauncher

_RUNTIMES = (OnnxRuntime(), OpenVino())


def foreign_runtime(foreign: Foreign) -> Runtime:
    """It raises for whatever is plainly missing, without asking the hub."""
    if foreign.problem:
        raise GateError(foreign.problem)
    if not foreign.hub and not foreign.path.exists():
        raise GateError(f"There is no export at {foreign.path}. Give an .onnx or .xml file, or the folder it is in.")
    named = foreign.graphs[0] if foreign.graphs else foreign.hub and foreign.hub.path
    for runtime in _RUNTIMES:
        if named.lower().endswith(runtime.suffix) if named else _candidates(foreign.path, runtime):
            if obstacle := runtime.obstacle():
                raise GateError(obstacle)
            return runtime
    raise GateError(f"{foreign.path} holds no ONNX graph (.onnx) and no OpenVINO IR (.xml). Give a path that does.")


def runtime_of(cell: Cell) -> Runtime | None:
    """Return a cell's runtime, or None for an export that is missing, which the cell itself will report."""
    if not isinstance(cell.target, Foreign):
        return cell.target.runtime
    try:
        return foreign_runtime(cell.target)
    except GateError:
        return None


def find_foreign(
    foreign: Foreign, pipeline: Pipeline, store: Store, launcher: WorkerLauncher
) -> tuple[Location, dict[str, Path]]:
    """Where it is on this machine, and its graphs by role."""
    runtime, path = foreign_runtime(foreign), foreign.path
    if foreign.hub:
        return _fetch(foreign, foreign.hub, pipeline, store, launcher)
    if path.is_dir() and not foreign.graphs:
        location, files = find_in_folder(path, runtime, pipeline)
        return replace(location, folder=_companions(path, files["model"].parent) or path), files
    home, wanted = (path, foreign.graphs) if foreign.graphs else (path.parent, (path.name,))
    # A named file is checked alone, unless the model cannot run without a second graph.
    beside = [file.name for file in home.iterdir()] if foreign.graphs or len(pipeline.layouts[0]) > 1 else wanted
    names = _by_role(wanted, beside, pipeline, str(home))
    # Files that merely lie beside a named file are not its own.
    laid_out = foreign.graphs or home.resolve().name in FORMAT_FOLDERS
    location = Location(path, (_companions(home, home) or home) if laid_out else None, _left(wanted, names.values()))
    return location, {role: home / name for role, name in names.items()}


def find_in_folder(path: Path, runtime: Runtime, pipeline: Pipeline) -> tuple[Location, dict[str, Path]]:
    """The one export in a folder. It has no graphs if the folder has none."""
    found = _candidates(path, runtime)
    names = [file.name for file in found]
    files = pipeline.find_files(found[0].parent, runtime.suffix) if found else {}
    if not files and len(found) > 1:
        cure = f"Name one, or check each with {found[0].parent / '*'}{runtime.suffix}."
        raise GateError(f"{found[0].parent} holds several graphs ({', '.join(names)}). {cure}")
    files = files or ({"model": found[0]} if found else {})
    others = [name for name in names if "tokenizer" not in name]
    return Location(path, path, _left(others, [file.name for file in files.values()])), files


def _candidates(path: Path, runtime: Runtime) -> list[Path]:
    if path.is_file():
        return [path] if path.suffix.lower() == runtime.suffix else []
    found = (sorted((path / folder).glob(f"*{runtime.suffix}")) for folder in ("", *FORMAT_FOLDERS))
    return next(filter(None, found), [])


def _companions(named: Path, home: Path) -> Path | None:
    """`home` is the folder of its graphs."""
    above = [home.resolve().parent] if home.resolve().name in FORMAT_FOLDERS else []
    folders = [named, home, *above]
    index = with_preprocessing([[file.name for file in folder.glob("*")] for folder in folders])
    return None if index is None else folders[index]


def _left(names: Sequence[str], used: Collection[str]) -> tuple[str, ...]:
    return tuple(f"{name} not checked" for name in names if name not in used)


def _by_role(wanted: Sequence[str], beside: Collection[str], pipeline: Pipeline, where: str) -> Mapping[str, str]:
    """The first layout that has one of the `wanted` graphs, with the rest of it from the same variant."""
    variant, ending = split_name(wanted[0], GRAPH_STEMS)
    layouts = [names for names in pipeline.file_names(ending) if set(names.values()) & set(wanted)]
    if whole := next((names for names in layouts if set(names.values()) <= set(beside)), None):
        return whole
    if layouts and (len(wanted) > 1 or len(pipeline.stages) > 1):
        # Among layouts that lack as much, ours come first, and nobody else writes those.
        lacking = min(([name for name in names.values() if name not in beside] for names in layouts[::-1]), key=len)
        raise GateError(f"{wanted[0]} cannot run without {' and '.join(lacking)}, which {where} lacks. Add that there.")
    if len(wanted) > 1:
        raise GateError(f"{', '.join(wanted)} in {where} do not make one {variant} for this model's task. Name one.")
    return {"model": wanted[0]}


def _fetch(
    foreign: Foreign, address: Address, pipeline: Pipeline, store: Store, launcher: WorkerLauncher
) -> tuple[Location, dict[str, Path]]:
    listing = foreign.listing or launcher.run("asking the hub", list_files, address)
    commit, sizes, path = listing["commit"], listing["sizes"], PurePosixPath(address.path)
    if not foreign.graphs and address.path not in sizes:
        raise not_there(address, listing)
    for note in listing["notes"]:
        launcher.tell(note)

    def under(folder: PurePosixPath) -> list[str]:
        return [str(file.relative_to(folder)) for file in map(PurePosixPath, sizes) if folder in file.parents]

    home, wanted = (path, foreign.graphs) if foreign.graphs else (path.parent, (path.name,))
    names = _by_role(wanted, list(filter(is_graph, under(home))), pipeline, address.repo)
    graphs, folders = {role: str(home / name) for role, name in names.items()}, [home, *home.parents]
    top = folders[with_preprocessing([[n for n in under(each) if "/" not in n] for each in folders]) or 0]
    small = [str(top / name) for name in needed_files(under(top), code=False) if not name.endswith(WEIGHT_SUFFIXES)]

    def build(folder: Path) -> None:
        def copy(files: Sequence[str]) -> None:
            part = {name: sizes[name] for name in files if name in sizes}
            launcher.run(f"downloading {', '.join(files[:2])}", copy_files, address, commit, part, folder)

        launcher.tell(f"fetching {', '.join(graphs.values())} of {address.repo}")
        copy([*graphs.values(), *small])
        if weights := launcher.run("reading the graphs", _weight_files, foreign_runtime(foreign), folder, graphs):
            copy(weights)

    # A copy made from a partial listing may lack weight files that a longer one has.
    recipe = {"export": address.repo, "commit": commit, "files": [*graphs.values(), *small], "of": len(sizes)}
    root = store.obtain(recipe, build, launcher.tell).path
    unchecked = _left(wanted, names.values()) + tuple(listing["notes"])
    origin = Address(address.repo, commit, graphs["model"])
    return Location(root / top, root / top, unchecked, origin), {role: root / name for role, name in graphs.items()}


def _weight_files(runtime: Runtime, folder: Path, graphs: Mapping[str, str]) -> list[str]:
    """An ONNX graph names its own. One that lies outside the graph's folder is left for the checks to object to."""
    if isinstance(runtime, OpenVino):
        return [str(PurePosixPath(name).with_suffix(".bin")) for name in graphs.values()]
    files = {file for name in graphs.values() for file in runtime.inspect(folder / name, Loading("")).files[1:]}
    return sorted(file.relative_to(folder).as_posix() for file in files if file.is_relative_to(folder))
