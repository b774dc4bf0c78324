"""What a server does before a vision-language model's decoder: run each image, and put it among the embeddings."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from exportgate.core.arrays import Array, DeviceArray
from exportgate.core.errors import Refused
from exportgate.models.graph import recording
from exportgate.models.graph.ports import GraphPorts
from exportgate.models.graph.stepper import Embedding, run_graph
from exportgate.models.graph.vision_wiring import IMAGE_TOKEN, VisionWiring
from exportgate.pipelines.facts import PromptImage, VisionFacts
from exportgate.pipelines.image_tokens import grid_offsets, with_features
from exportgate.pipelines.pipeline import DEEPSTACK, EMBEDS, IMAGE_FEATURES
from exportgate.pipelines.token_plan import PAD
from exportgate.runtimes.base import Session

Feeds = Mapping[str, Array]
Returned = Mapping[str, DeviceArray]
_MOST_KEPT = 64
# Of a tower's inner values, which have a row for each patch.
_MOST_ROWS = 128


@dataclass(frozen=True)
class Seen:
    # A row for each of an image's tokens. Those that some decoders add to their first layers follow in each row.
    features: Array
    # What a PyTorch model needs to have kept for as long as it may be shown the image.
    held: object = None


@dataclass
class Memory:
    """A vision tower can take a minute for one image, so probes share what it made."""

    by_processor: dict[tuple[int, bool], Seen] = field(default_factory=dict)
    by_pixels: dict[tuple[int, bytes], Seen] = field(default_factory=dict)


@dataclass(frozen=True)
class VisionStages:
    sessions: Mapping[str, Session]
    wiring: VisionWiring
    facts: VisionFacts
    # The tower's inputs for an image: by the artifact's own processor if it is `served`, and else by the source's.
    prepare: Callable[[PromptImage, bool], Feeds]
    memory: Memory

    def look(self, tokens: Iterable[int], served: bool) -> dict[int, Seen]:
        known, alike = self.memory.by_processor, self.memory.by_pixels
        if len(alike) > _MOST_KEPT:
            known.clear()
            alike.clear()
        for token in (token for token in tokens if (token, served) not in known):
            feeds = self.prepare(image := self.facts.image(token), served)
            key = token, hashlib.sha256(b"".join(value.tobytes() for value in feeds.values())).digest()
            known[token, served] = alike[key] = alike.get(key) or self.see(image, feeds)[0]
        return {token: known[token, served] for token in tokens}

    def see(self, image: PromptImage, feeds: Feeds) -> tuple[Seen, Returned]:
        """And all that the runtime returned."""
        returned, outputs = self._run(self.wiring.tower, {**feeds, IMAGE_TOKEN: np.array([image.token])})
        parts = [outputs[name] for name in (IMAGE_FEATURES, DEEPSTACK)[: 1 + bool(self.facts.deepstack)]]
        if parts[0].shape[-1] != self.facts.width or parts[0].size != image.count * self.facts.width:
            shape, places = list(parts[0].shape), f"{image.count} places of width {self.facts.width}"
            raise Refused(f"{IMAGE_FEATURES} has shape {shape}, and the prompt has {places} for {image.item.label!r}")
        features = np.concatenate([part.reshape(image.count, -1) for part in parts], axis=1)
        return Seen(features, returned.get(IMAGE_TOKEN)), returned

    def trace(self, token: int, served: bool, tapped: Callable[[str, Returned], Feeds]) -> dict[str, Array]:
        """The tower's inner values for one image. They are sorted, since exports keep patches in different orders."""
        _, returned = self.see(image := self.facts.image(token), self.prepare(image, served))
        modules = recording.modules(tapped(self.wiring.tower.role, returned), None)
        return {name: np.sort(value, 0)[:: len(value) // _MOST_ROWS + 1].copy() for name, value in modules.items()}

    def timed(self, tokens: Array) -> tuple[Embedding, Array]:
        """Runs the tower for each row of a timed request, with no processor, and puts the image before its tokens."""
        image, pixels = self.facts.images[0], {name: each.example() for name, each in self.facts.inputs.items()}
        seen = [self.see(image, pixels)[0] for _ in tokens]
        shown = np.pad(tokens, ((0, 0), (image.count, 0)), constant_values=image.token)
        return partial(self.inputs, {image.token: seen[0]}), shown

    def inputs(self, seen: Mapping[int, Seen], ports: GraphPorts, history: Array, values: Feeds) -> dict[str, Array]:
        """The decoder's inputs for a step. `values` are those for plain text, and `history` has every token so far."""
        ids, facts, found = values["input_ids"], self.facts, dict(values)
        if facts.on_grid and "position_ids" in ports.inputs:
            shape, plain = ports.inputs["position_ids"][1].shape, values["position_ids"][None]
            grid = plain + grid_offsets(history, facts)[..., -ids.shape[1] :]
            # Some exports take the plain positions too, before the others.
            found |= {"position_ids": np.concatenate([plain, grid]) if shape[:1] == (4,) else grid} if shape[2:] else {}
            found |= {} if self.wiring.embed else {"position_ids": grid}
        if not self.wiring.embed:
            return found
        found |= {"input_ids": np.where(ids < PAD, facts.placeholder, ids), "token_type_ids": ids < PAD}
        found |= self._run(self.wiring.embed, found)[1]
        if (embeds := found[EMBEDS]).shape != (*ids.shape, facts.width):
            raise Refused(f"{EMBEDS} has shape {list(embeds.shape)} for input_ids of shape {list(ids.shape)}")
        wide = np.pad(embeds, ((0, 0), (0, 0), (0, facts.deepstack * facts.width))) if facts.deepstack else embeds
        merged = with_features(wide, ids, {token: each.features for token, each in seen.items()}, facts)
        return found | {EMBEDS: merged[..., : facts.width], DEEPSTACK: merged[..., facts.width :]}

    def _run(self, ports: GraphPorts, values: Feeds) -> tuple[Returned, dict[str, Array]]:
        if absent := [name for name in ports.inputs if name not in values]:
            raise Refused(f"the processor makes no {absent[0]}")
        session = self.sessions[ports.role]
        feeds = {name: np.ascontiguousarray(values[ours], port.dtype) for ours, (name, port) in ports.inputs.items()}
        returned = run_graph(session, feeds)
        outputs = {
            ours: session.to_host(returned[name]) for ours, (name, _) in ports.outputs.items() if name in returned
        }
        if ports is self.wiring.tower and self.facts.deepstack and DEEPSTACK not in outputs:
            raise Refused(f"the vision encoder has no output {DEEPSTACK}, which the source adds to its first layers")
        return returned, outputs
