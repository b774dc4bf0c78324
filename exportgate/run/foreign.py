"""Finds the files of an export made elsewhere, on disk or on the hub."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from exportgate.core.errors import GateError
from exportgate.matrix.exports import GRAPH_STEMS, SAFETENSORS_VARIANT
from exportgate.matrix.schema import Cell, Endpoint, Foreign, Source
from exportgate.models.artifact import Location
from exportgate.models.graph.transformers_manifest import MANIFEST, require_checkable
from exportgate.models.llamacpp.runtime import LlamaCpp
from exportgate.models.pytorch.quantised_runtime import QuantisedSafetensors
from exportgate.pipelines.pipeline import Pipeline
from exportgate.run.checkpoints import fetch_checkpoint
from exportgate.runtimes.base import Loading, Runtime
from exportgate.runtimes.onnxruntime import OnnxRuntime
from exportgate.runtimes.openvino import OpenVino
from exportgate.sources.checkpoint import WEIGHT_SUFFIXES, needed_files
from exportgate.sources.hub_exports import Address, copy_files, list_files, not_there
from exportgate.sources.hub_listing import Listing
from exportgate.sources.quantised.declared import declared, shards_in
from exportgate.sources.split_files import parts_of
from exportgate.sources.variants import FORMAT_FOLDERS, is_graph, split_name, with_preprocessing
from exportgate.store.objects import Store
from exportgate.workers.worker import WorkerLauncher

_RUNTIMES = (OnnxRuntime(), OpenVino(), LlamaCpp())


def foreign_runtime(foreign: Foreign) -> Runtime:
    """Return the runtime for an export's graphs. It raises for whatever is plainly missing, without asking the hub."""
    if foreign.problem:
        raise GateError(foreign.problem)
    if not foreign.hub and not foreign.path.exists():
        raise GateError(f"There is no export at {foreign.path}. Give an .onnx, .xml or .gguf file, or its folder.")
    for runtime in _RUNTIMES:
        if _has_graph_for(foreign, runtime):
            if obstacle := runtime.obstacle():
                raise GateError(obstacle)
            return runtime
    if _is_quantised_folder(foreign):
        return QuantisedSafetensors()
    raise GateError(
        f"{foreign.path} holds no ONNX graph (.onnx), no OpenVINO IR (.xml), no GGUF file, and no safetensors with a "
        "quantization_config in config.json. Give a path that does."
    )


def _is_quantised_folder(foreign: Foreign) -> bool:
    if foreign.hub:
        return foreign.graphs == SAFETENSORS_VARIANT
    folder = _folder_of_shards(foreign.path)
    return folder.is_dir() and bool(declared(folder)) and bool(shards_in(folder))


def _folder_of_shards(path: Path) -> Path:
    return path.parent if path.suffix == QuantisedSafetensors.suffix and path.is_file() else path


def _has_graph_for(foreign: Foreign, runtime: Runtime) -> bool:
    if foreign.graphs:
        return foreign.graphs[0].lower().endswith(runtime.suffix)
    if foreign.hub and foreign.hub.path:
        return foreign.hub.path.lower().endswith(runtime.suffix)
    return bool(_graphs_at(foreign.path, runtime))


def runtime_of(cell: Cell) -> Runtime | None:
    """Return a cell's runtime, or None for a server, or for an export that is missing."""
    if isinstance(cell.target, Endpoint):
        return None
    if not isinstance(cell.target, Foreign):
        return cell.target.runtime
    try:
        return foreign_runtime(cell.target)
    except GateError:
        return None


def find_foreign(
    foreign: Foreign, pipeline: Pipeline, store: Store, launcher: WorkerLauncher
) -> tuple[Location, dict[str, Path]]:
    """Return where an export is on this machine, and its graphs by role. One on the hub is fetched first."""
    runtime = foreign_runtime(foreign)
    if isinstance(runtime, QuantisedSafetensors):
        return _find_quantised(foreign, launcher)
    if runtime.is_gguf:
        return _find_gguf(foreign, runtime, store, launcher)
    if foreign.hub:
        return _fetch(foreign, foreign.hub, pipeline, store, launcher)
    if foreign.graphs:
        return _find_variant(foreign.path, foreign.graphs, pipeline)
    if not foreign.path.is_dir():
        return _find_named_file(foreign.path, pipeline)
    location, files = find_in_folder(foreign.path, runtime, pipeline)
    return replace(location, folder=_settings_folder(foreign.path, files["model"].parent)), files


def find_in_folder(path: Path, runtime: Runtime, pipeline: Pipeline) -> tuple[Location, dict[str, Path]]:
    """Return where the one export in a folder is, and its graphs by role. It has none if the folder has none."""
    graphs = _graphs_at(path, runtime)
    if not graphs:
        return Location(path, path), {}
    folder = graphs[0].parent
    names = [graph.name for graph in graphs]

    require_checkable(folder)
    files = pipeline.find_files(folder, runtime.suffix)
    if not files:
        if len(graphs) > 1:
            advice = f"Name one, or check each with {folder / '*'}{runtime.suffix}."
            raise GateError(f"{folder} holds several graphs ({', '.join(names)}). {advice}")
        files = {"model": graphs[0]}

    # OpenVINO keeps a tokenizer as graphs too.
    model_graphs = [name for name in names if "tokenizer" not in name]
    used = [file.name for file in files.values()]
    return Location(path, path, _unchecked_notes(model_graphs, used)), files


def _find_quantised(foreign: Foreign, launcher: WorkerLauncher) -> tuple[Location, dict[str, Path]]:
    """Return where a folder of quantised safetensors is, and its first shard. One on the hub is fetched first."""
    location = Location(foreign.path, _folder_of_shards(foreign.path))
    if foreign.hub:
        notes: list[str] = []
        folder = fetch_checkpoint(Source(foreign.hub.repo, revision=foreign.hub.revision), launcher, notes)
        if not declared(folder):
            raise GateError(
                f"{foreign.hub.repo} has no graph, and its weights are not quantised. Give it as the source."
            )
        location = Location(folder, folder, tuple(notes), origin=Address(foreign.hub.repo, folder.name))
    assert location.folder
    return location, {"model": shards_in(location.folder)[0]}


def _find_gguf(
    foreign: Foreign, runtime: Runtime, store: Store, launcher: WorkerLauncher
) -> tuple[Location, dict[str, Path]]:
    """Return where a GGUF file is, and its first part. The engine reads nothing beside it, so it has no folder."""
    if foreign.hub:
        return _fetch_gguf(foreign, foreign.hub, store, launcher)
    file = foreign.path / foreign.graphs[0] if foreign.graphs else foreign.path
    if file.is_dir():
        files = [each for each in _graphs_at(file, runtime) if is_graph(each.name)]
        if len(files) != 1:
            names = ", ".join(each.name for each in files) or "none is a model"
            raise GateError(
                f"{file} holds several GGUF files ({names}). Name one, or check each with {file / '*.gguf'}."
            )
        file = files[0]
    return Location(file, folder=None), {"model": file.with_name(parts_of(file.name)[0])}


def _fetch_gguf(
    foreign: Foreign, address: Address, store: Store, launcher: WorkerLauncher
) -> tuple[Location, dict[str, Path]]:
    """Copy a GGUF file, with all its parts, from the hub into the store. Return it as `_find_gguf` does."""
    listing = _listing_with(foreign, address, launcher)
    parts = parts_of(str(PurePosixPath(address.path, *foreign.graphs[:1])))

    def build(folder: Path) -> None:
        launcher.tell(f"fetching {parts[0]} of {address.repo}")
        _download(address, listing, parts, folder, launcher)

    present = [name for name in parts if name in listing["sizes"]]
    recipe = {"export": address.repo, "commit": listing["commit"], "files": present}
    file = store.obtain(recipe, build, launcher.tell).path / parts[0]
    origin = Address(address.repo, listing["commit"], parts[0])
    return Location(file, folder=None, unchecked=tuple(listing["notes"]), origin=origin), {"model": file}


def _listing_with(foreign: Foreign, address: Address, launcher: WorkerLauncher) -> Listing:
    """Return the files of an export's repository. It raises a GateError if the export is not among them."""
    listing = foreign.listing or launcher.run("asking the hub", list_files, address)
    if not foreign.graphs and address.path not in listing["sizes"]:
        raise not_there(address, listing)
    for note in listing["notes"]:
        launcher.tell(note)
    return listing


def _find_variant(folder: Path, graphs: Sequence[str], pipeline: Pipeline) -> tuple[Location, dict[str, Path]]:
    """Return where one of a folder's variants is, and its graphs by role."""
    present = [file.name for file in folder.iterdir()]
    names = _names_by_role(graphs, present, pipeline, str(folder))
    location = Location(folder, _settings_folder(folder, folder), _unchecked_notes(graphs, names.values()))
    return location, {role: folder / name for role, name in names.items()}


def _find_named_file(file: Path, pipeline: Pipeline) -> tuple[Location, dict[str, Path]]:
    """Return where the export is of which the user has named one file, and its graphs by role."""
    folder = file.parent
    # A named file is checked alone, unless the model cannot run without a second graph.
    needs_several_graphs = len(pipeline.layouts[0]) > 1 or (folder / MANIFEST).is_file()
    present = [other.name for other in folder.iterdir()] if needs_several_graphs else [file.name]
    names = _names_by_role([file.name], present, pipeline, str(folder))

    # Files that merely lie beside it are not its own, unless it is in a repository's onnx/ or openvino/.
    settings_folder = _settings_folder(folder, folder) if _is_format_folder(folder) else None
    location = Location(file, settings_folder, _unchecked_notes([file.name], names.values()))
    return location, {role: folder / name for role, name in names.items()}


def _graphs_at(path: Path, runtime: Runtime) -> list[Path]:
    """Return a runtime's graphs at a path: the file itself, or those in the folder, or in its onnx/ or openvino/."""
    if path.is_file():
        return [path] if path.suffix.lower() == runtime.suffix else []
    for subfolder in ("", *FORMAT_FOLDERS):
        graphs = sorted((path / subfolder).glob(f"*{runtime.suffix}"))
        if graphs:
            return graphs
    return []


def _is_format_folder(folder: Path) -> bool:
    return folder.resolve().name in FORMAT_FOLDERS


def _settings_folder(named: Path, graphs_folder: Path) -> Path:
    """Return the folder that has an export's tokenizer or processor, or the `named` one if none has."""
    folders = [named, graphs_folder]
    if _is_format_folder(graphs_folder):
        folders.append(graphs_folder.resolve().parent)
    contents = [[file.name for file in folder.glob("*")] for folder in folders]
    index = with_preprocessing(contents)
    return named if index is None else folders[index]


def _unchecked_notes(graphs: Sequence[str], used: Collection[str]) -> tuple[str, ...]:
    return tuple(f"{name} not checked" for name in graphs if name not in used)


def _names_by_role(wanted: Sequence[str], present: Collection[str], pipeline: Pipeline, where: str) -> dict[str, str]:
    """Return the first whole layout that has one of the `wanted` graphs, with the rest of it from the same variant.

    `present` names the files that it may take, and `where` is their place, for a message.
    """
    variant, ending = split_name(wanted[0], GRAPH_STEMS)
    layouts = [layout for layout in pipeline.file_names(ending) if set(layout.values()) & set(wanted)]
    missing_by_layout = []
    for layout in layouts:
        missing = [name for name in layout.values() if name not in present]
        if not missing:
            return layout
        missing_by_layout.append(missing)

    if layouts and (len(wanted) > 1 or len(pipeline.stages) > 1):
        # Among layouts that lack as much, take the last: ours come first, and nobody else writes those.
        missing = min(reversed(missing_by_layout), key=len)
        raise GateError(f"{wanted[0]} cannot run without {' and '.join(missing)}, which {where} lacks. Add that there.")
    if len(wanted) > 1:
        raise GateError(f"{', '.join(wanted)} in {where} do not make one {variant} for this model's task. Name one.")
    return {"model": wanted[0]}


def _fetch(
    foreign: Foreign, address: Address, pipeline: Pipeline, store: Store, launcher: WorkerLauncher
) -> tuple[Location, dict[str, Path]]:
    """Copy an export from the hub into the store. Return where it is there, and its graphs by role."""
    listing = _listing_with(foreign, address, launcher)
    path = PurePosixPath(address.path)
    graphs_folder = path if foreign.graphs else path.parent
    wanted = foreign.graphs or (path.name,)
    present = [name for name in _listed_under(listing, graphs_folder) if is_graph(name)]
    names = _names_by_role(wanted, present, pipeline, address.repo)
    graphs = {role: str(graphs_folder / name) for role, name in names.items()}

    settings_folder = _listed_settings_folder(listing, graphs_folder)
    settings_files = []
    for name in needed_files(_listed_under(listing, settings_folder), code=False):
        if not name.endswith(WEIGHT_SUFFIXES):
            settings_files.append(str(settings_folder / name))
    files = [*graphs.values(), *settings_files]

    def build(folder: Path) -> None:
        launcher.tell(f"fetching {', '.join(graphs.values())} of {address.repo}")
        _download(address, listing, files, folder, launcher)
        weight_files = launcher.run("reading the graphs", _weight_files, foreign_runtime(foreign), folder, graphs)
        if weight_files:
            _download(address, listing, weight_files, folder, launcher)

    # The listing's length counts, as a copy made from a partial one may lack weight files that a longer one has.
    recipe = {"export": address.repo, "commit": listing["commit"], "files": files, "of": len(listing["sizes"])}
    root = store.obtain(recipe, build, launcher.tell).path
    location = Location(
        path=root / settings_folder,
        folder=root / settings_folder,
        unchecked=(*_unchecked_notes(wanted, names.values()), *listing["notes"]),
        origin=Address(address.repo, listing["commit"], graphs["model"]),
    )
    return location, {role: root / name for role, name in graphs.items()}


def _listed_under(listing: Listing, folder: PurePosixPath) -> list[str]:
    """Return a repository's files at any depth in one of its folders, by their paths from that folder."""
    files = [PurePosixPath(name) for name in listing["sizes"]]
    return [str(file.relative_to(folder)) for file in files if folder in file.parents]


def _listed_settings_folder(listing: Listing, graphs_folder: PurePosixPath) -> PurePosixPath:
    """Return the nearest folder at or above the graphs that has a tokenizer or a processor, or else the graphs' own."""
    folders = [graphs_folder, *graphs_folder.parents]
    contents = []
    for folder in folders:
        contents.append([name for name in _listed_under(listing, folder) if "/" not in name])
    index = with_preprocessing(contents)
    return graphs_folder if index is None else folders[index]


def _download(address: Address, listing: Listing, files: Sequence[str], folder: Path, launcher: WorkerLauncher) -> None:
    """Copy into the folder those of the files that the repository has."""
    sizes = {name: listing["sizes"][name] for name in files if name in listing["sizes"]}
    launcher.run(f"downloading {', '.join(files[:2])}", copy_files, address, listing["commit"], sizes, folder)


def _weight_files(runtime: Runtime, folder: Path, graphs: Mapping[str, str]) -> list[str]:
    """Return the files in which the graphs keep their weights, by their paths from the folder."""
    if isinstance(runtime, OpenVino):
        return [str(PurePosixPath(name).with_suffix(".bin")) for name in graphs.values()]
    files: set[Path] = set()
    for name in graphs.values():
        # An ONNX graph names its own. The first of its files is the graph itself.
        files.update(runtime.inspect(folder / name, Loading("")).files[1:])
    # One that lies outside the folder is left for the checks to object to.
    return sorted(file.relative_to(folder).as_posix() for file in files if file.is_relative_to(folder))
