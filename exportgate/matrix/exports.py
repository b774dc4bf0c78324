"""From the path of an export made elsewhere to its cells: one, or one for each variant that is there."""

from dataclasses import dataclass, field, replace

from exportgate.core.errors import GateError
from exportgate.matrix.schema import Foreign
from exportgate.sources.hub_exports import SCHEME, Address, Listing, list_files, not_there
from exportgate.sources.variants import find_variants, is_pattern
from exportgate.tasks import TASKS

GRAPH_STEMS = frozenset(stem for task in TASKS.values() for names in task.pipeline.layouts for stem in names.values())


@dataclass(frozen=True)
class Exports:
    # Each repository's files, or why they are unknown. xdist's workers get the controller's, and so the same cells.
    listings: dict[str, Listing | str] = field(default_factory=dict)

    def expand(self, entry: Foreign, text: str) -> list[Foreign]:
        """`text` is its path as it was typed. If its variants cannot be listed, it is one cell, which is an error."""
        address = Address.parse(text) if text.startswith(SCHEME) else None
        if address.names_one_graph if address else entry.path.exists() or not is_pattern(entry.path.name):
            return [replace(entry, hub=address)]
        try:
            found = self._on_hub(entry, address) if address else _on_disk(entry)
        except GateError as error:
            return [replace(entry, entry=entry.name, problem=str(error))]
        return [replace(variant, name=f"{entry.name}-{name}", entry=entry.name) for name, variant in found.items()]

    def _on_hub(self, entry: Foreign, address: Address) -> dict[str, Foreign]:
        if (key := str(replace(address, path=""))) not in self.listings:
            try:
                self.listings[key] = list_files(address)
            except GateError as error:
                self.listings[key] = str(error)
        if isinstance(listing := self.listings[key], str):
            raise GateError(listing)
        if not (found := find_variants(listing["sizes"], address.path, GRAPH_STEMS)):
            raise not_there(address, listing)
        return {
            name: replace(entry, hub=replace(address, path=each.folder), graphs=each.graphs, listing=listing)
            for name, each in found.items()
        }


def _on_disk(entry: Foreign) -> dict[str, Foreign]:
    folder = entry.path.parent
    if not (found := find_variants((file.name for file in folder.glob("*")), entry.path.name, GRAPH_STEMS)):
        raise GateError(f"No .onnx or .xml file matches {entry.path}. Mend the path; only a file's name may have a *.")
    return {name: replace(entry, path=folder, graphs=each.graphs) for name, each in found.items()}
