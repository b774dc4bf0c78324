"""What a server does before a vision-language model's decoder: encode each image, and put it among the embeddings."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.errors import Refused
from exportgate.metrics.answer import Answer
from exportgate.models.graph import recording
from exportgate.models.graph.loaded_graphs import Feeds, LoadedGraphs, Returned
from exportgate.models.graph.ports import GraphPorts
from exportgate.models.graph.stepper import Embedding
from exportgate.models.graph.vision_wiring import IMAGE_TOKEN, VisionWiring
from exportgate.pipelines.facts import PromptImage, VisionFacts
from exportgate.pipelines.image_tokens import grid_offsets, with_features
from exportgate.pipelines.pipeline import DEEPSTACK, EMBEDS, IMAGE_FEATURES, IMAGE_TOKEN_COUNT
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import PAD

# Past this many images, the features of all of them are forgotten.
_MOST_REMEMBERED = 64
# A vision encoder's inner values have a row for each patch. A trace keeps at most this many.
_MOST_TRACED_ROWS = 128


@dataclass(frozen=True)
class EncodedImage:
    """What the vision encoder has made of one image."""

    # A row for each of the image's tokens. The features that some decoders add to their first layers end each row.
    features: Array
    # A PyTorch model knows the image only for as long as this is kept.
    keep_alive: object = None


@dataclass
class Memory:
    """The images that a model has encoded. A vision encoder can take a minute for one, so probes share them."""

    # By the image's token, and whether the artifact's own processor prepared it.
    by_processor: dict[tuple[int, bool], EncodedImage] = field(default_factory=dict)
    # By the image's token and a digest of its pixels, since the two processors often make the same.
    by_pixels: dict[tuple[int, bytes], EncodedImage] = field(default_factory=dict)


@dataclass(frozen=True)
class VisionStages:
    """A loaded vision encoder, with the graph that embeds tokens.

    `served` says that the artifact's own processor prepares the images, and not the source's.
    """

    graphs: LoadedGraphs
    wiring: VisionWiring
    facts: VisionFacts
    # Returns the processor's output for a probe.
    preprocess: Callable[[Probe], Feeds]
    memory: Memory

    def answer(self, probe: Probe) -> Answer:
        """Return the answer to a probe of the vision encoder alone, which has one image."""
        assert probe.plan
        (image,) = self.encode_images(probe.plan.images, probe.served).values()
        features = image.features[None]
        return recording.position_vectors(IMAGE_FEATURES, features, np.ones(features.shape[:2], bool))

    def trace(self, probe: Probe) -> dict[str, Array]:
        """Return the vision encoder's inner values for a probe of it alone."""
        assert probe.plan
        image = self.facts.image(probe.plan.images[0])
        _, returned = self._encode(image, self._pixels(image, probe.served))
        modules = self.graphs.module_outputs(self.wiring.encoder.role, returned)
        found = {}
        for name, rows in recording.module_rows(modules, None).items():
            stride = len(rows) // _MOST_TRACED_ROWS + 1
            # Exports keep patches in different orders, so each column is sorted.
            found[name] = np.sort(rows, axis=0)[::stride].copy()
        return found

    def encode_images(self, tokens: Sequence[int], served: bool) -> dict[int, EncodedImage]:
        """Return the images that have these tokens, encoded. Those in memory are not encoded again."""
        if len(self.memory.by_pixels) > _MOST_REMEMBERED:
            self.memory.by_processor.clear()
            self.memory.by_pixels.clear()
        return {token: self._remembered(token, served) for token in tokens}

    def embedding(self, tokens: Sequence[int], served: bool) -> Embedding:
        """Return what makes a decoder's inputs for steps that may hold the images with these tokens."""
        return partial(self._decoder_inputs, self.encode_images(tokens, served))

    def with_timed_image(self, tokens: Array) -> tuple[Embedding, Array]:
        """Return the embedding and the tokens of a timed request that has an image before each row of `tokens`.

        It runs the vision encoder once for each row, as a server would, but with no processor.
        """
        image = self.facts.images[0]
        pixels = {name: each.example() for name, each in self.facts.inputs.items()}
        encoded = [self._encode(image, pixels)[0] for _ in tokens]
        with_image = np.pad(tokens, ((0, 0), (image.count, 0)), constant_values=image.token)
        return partial(self._decoder_inputs, {image.token: encoded[0]}), with_image

    # The vision encoder.

    def _remembered(self, token: int, served: bool) -> EncodedImage:
        """Return the encoded image that has this token. The vision encoder runs only if memory lacks it."""
        memory = self.memory
        if (token, served) not in memory.by_processor:
            image = self.facts.image(token)
            pixels = self._pixels(image, served)
            digest = hashlib.sha256(b"".join(value.tobytes() for value in pixels.values())).digest()
            if (token, digest) not in memory.by_pixels:
                memory.by_pixels[token, digest], _ = self._encode(image, pixels)
            memory.by_processor[token, served] = memory.by_pixels[token, digest]
        return memory.by_processor[token, served]

    def _pixels(self, image: PromptImage, served: bool) -> Feeds:
        return self.preprocess(Probe("", (image.item,), served=served))

    def _encode(self, image: PromptImage, pixels: Feeds) -> tuple[EncodedImage, Returned]:
        """Run the vision encoder on one image. Return the result, and all that the runtime returned."""
        outputs, returned = self._run(self.wiring.encoder, {**pixels, IMAGE_TOKEN: np.array([image.token])})
        if self.facts.deepstack and DEEPSTACK not in outputs:
            raise Refused(f"the vision encoder has no output {DEEPSTACK}, which the source adds to its first layers")
        width = self.facts.width
        main = outputs[IMAGE_FEATURES]
        if IMAGE_TOKEN_COUNT in outputs:
            main = main[: outputs[IMAGE_TOKEN_COUNT].item()]
        if main.shape[-1] != width or main.size != image.count * width:
            places = f"{image.count} places of width {width}"
            raise Refused(
                f"{IMAGE_FEATURES} has shape {list(main.shape)}, and the prompt has {places} for {image.item.label!r}"
            )
        parts = [main, outputs[DEEPSTACK]] if self.facts.deepstack else [main]
        features = np.concatenate([part.reshape(image.count, -1) for part in parts], axis=1)
        return EncodedImage(features, returned.get(IMAGE_TOKEN)), returned

    # The decoder's inputs.

    def _decoder_inputs(
        self, images: Mapping[int, EncodedImage], decoder: GraphPorts, history: Array, text_inputs: Feeds
    ) -> dict[str, Array]:
        """Return a step's inputs, from those that plain text would have. `history` has every token so far."""
        inputs = dict(text_inputs)
        if self.facts.on_grid and "position_ids" in decoder.inputs:
            inputs["position_ids"] = self._grid_positions(decoder, history, text_inputs["position_ids"])
        if self.wiring.embed is None:
            return inputs

        ids = text_inputs["input_ids"]
        is_image = ids < PAD
        inputs["input_ids"] = np.where(is_image, self.facts.placeholder, ids)
        inputs["token_type_ids"] = is_image
        embedded, _ = self._run(self.wiring.embed, inputs)
        inputs |= embedded
        return inputs | self._with_images(inputs[EMBEDS], ids, images)

    def _grid_positions(self, decoder: GraphPorts, history: Array, plain: Array) -> Array:
        """Return a step's position_ids for multimodal RoPE, in the shape that the decoder takes."""
        on_grid: Array = plain[None] + grid_offsets(history, self.facts)[..., -plain.shape[1] :]
        if self.wiring.embed is None:
            # This is PyTorch, which takes them whatever shape its port states.
            return on_grid
        shape = decoder.inputs["position_ids"].port.shape
        if len(shape) < 3:
            return plain
        if shape[0] == 4:
            # Some exports take the plain positions too, before those of time, height and width.
            return np.concatenate([plain[None], on_grid])
        return on_grid

    def _with_images(self, embeds: Array, ids: Array, images: Mapping[int, EncodedImage]) -> dict[str, Array]:
        """Return the embeddings with each image's features in its places, and the features for the first layers."""
        width = self.facts.width
        if embeds.shape != (*ids.shape, width):
            raise Refused(f"{EMBEDS} has shape {list(embeds.shape)} for input_ids of shape {list(ids.shape)}")
        if self.facts.deepstack:
            embeds = np.pad(embeds, ((0, 0), (0, 0), (0, self.facts.deepstack * width)))
        features = {token: image.features for token, image in images.items()}
        merged = with_features(embeds, ids, features, self.facts)
        return {EMBEDS: merged[..., :width], DEEPSTACK: merged[..., width:]}

    def _run(self, ports: GraphPorts, values: Feeds) -> tuple[dict[str, Array], Returned]:
        """Run one of the two graphs. Return its outputs by our names, and all that the runtime returned."""
        for name in ports.inputs:
            if name not in values:
                raise Refused(f"the processor makes no {name}")
        returned = self.graphs.run(ports, values)
        to_host = self.graphs.sessions[ports.role].to_host
        outputs = {ours: to_host(returned[name]) for ours, (name, _) in ports.outputs.items() if name in returned}
        return outputs, returned
