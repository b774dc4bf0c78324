"""From the path of an export made elsewhere to its cells: one, or one for each variant that is there."""

from dataclasses import dataclass, field, replace

from exportgate.core.errors import GateError
from exportgate.matrix.schema import Foreign
from exportgate.sources.hub_exports import SCHEME, Address, Listing, list_files, not_there
from exportgate.sources.variants import find_variants, is_pattern
from exportgate.tasks import TASKS


def _graph_stems() -> frozenset[str]:
    stems = set[str]()
    for task in TASKS.values():
        for layout in task.pipeline.layouts:
            stems.update(layout.values())
    return frozenset(stems)


# The names that any task's graph files have, without a suffix or a variant's ending.
GRAPH_STEMS = _graph_stems()
# The `graphs` of a repository on the hub that has only weights, which must then be quantised.
SAFETENSORS_VARIANT = ("*.safetensors",)


@dataclass(frozen=True)
class Exports:
    """Finds the variants of exports made elsewhere, and lists each repository on the hub only once."""

    # Each repository's files, or why they are unknown. xdist's workers get the controller's, and so the same cells.
    listings: dict[str, Listing | str] = field(default_factory=dict)

    def expand(self, entry: Foreign, text: str) -> list[Foreign]:
        """Return the exports that an entry stands for. `text` is its path as it was typed.

        If its variants cannot be listed, it stands for one export, whose cell ends in an error.
        """
        address = Address.parse(text) if text.startswith(SCHEME) else None
        if _is_one_export(entry, address):
            return [replace(entry, hub=address)]
        try:
            variants = self._variants_on_hub(entry, address) if address else _variants_on_disk(entry)
        except GateError as error:
            return [replace(entry, entry=entry.name, problem=str(error))]
        return [replace(variant, name=f"{entry.name}-{name}", entry=entry.name) for name, variant in variants.items()]

    def _variants_on_hub(self, entry: Foreign, address: Address) -> dict[str, Foreign]:
        listing = self._listing(address)
        variants = find_variants(listing["sizes"], address.path, GRAPH_STEMS)
        has_weights = any(name.endswith(".safetensors") and "/" not in name for name in listing["sizes"])
        if not variants and has_weights and not address.path:
            return {"safetensors": replace(entry, hub=address, graphs=SAFETENSORS_VARIANT)}
        if not variants:
            raise not_there(address, listing)
        exports = {}
        for name, variant in variants.items():
            folder = replace(address, path=variant.folder)
            exports[name] = replace(entry, hub=folder, graphs=variant.graphs, listing=listing)
        return exports

    def _listing(self, address: Address) -> Listing:
        repository = str(replace(address, path=""))
        if repository not in self.listings:
            try:
                self.listings[repository] = list_files(address)
            except GateError as error:
                self.listings[repository] = str(error)
        listing = self.listings[repository]
        if isinstance(listing, str):
            raise GateError(listing)
        return listing


def _is_one_export(entry: Foreign, address: Address | None) -> bool:
    """Return whether an entry's path names a single export, and so has no variants to list."""
    if address:
        return address.names_one_graph
    return entry.path.exists() or not is_pattern(entry.path.name)


def _variants_on_disk(entry: Foreign) -> dict[str, Foreign]:
    folder = entry.path.parent
    file_names = [file.name for file in folder.glob("*")]
    variants = find_variants(file_names, entry.path.name, GRAPH_STEMS)
    if not variants:
        raise GateError(f"No .onnx, .xml or .gguf file matches {entry.path}. Only a file's name may have a *.")
    return {name: replace(entry, path=folder, graphs=variant.graphs) for name, variant in variants.items()}
