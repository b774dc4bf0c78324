"""Lays our graphs for speech and for images out in another folder, as OpenVINO GenAI's pipelines take them."""

import filecmp
import os
from collections.abc import Mapping
from pathlib import Path

from exportgate.core.files import write_json
from exportgate.sources.config_files import read_json


def lay_out_whisper(graphs: Mapping[str, Path], folder: Path) -> None:
    """Write the two graphs of WhisperPipeline, whose decoder has the cross-attention graph inside it."""
    import openvino

    from exportgate.make.rewrites.openvino_ir import keep_cross_inside

    decoder = openvino.Core().read_model(graphs["model"])
    cross = openvino.Core().read_model(graphs["cross"])
    keep_cross_inside(decoder, cross)
    openvino.save_model(decoder, folder / graphs["model"].name, compress_to_fp16=False)
    _link(graphs["encoder"], folder / graphs["encoder"].name)


def lay_out_vision_language(graphs: Mapping[str, Path], folder: Path) -> None:
    """Write the three graphs of VLMPipeline and the image processor's settings, beside the folder's config.json."""
    _write_with_batch_axis(graphs["vision"], folder / "openvino_vision_embeddings_model.xml")
    _link(graphs["embed"], folder / "openvino_text_embeddings_model.xml")

    language_model = folder / "openvino_language_model.xml"
    config = read_json(folder / "config.json") or {}
    if config.get("model_type") == "gemma3":
        _write_with_anchored_positions(graphs["model"], language_model)
    else:
        _link(graphs["model"], language_model)

    # transformers 5 keeps these inside the processor's file, where the engine does not look.
    processor = read_json(folder / "processor_config.json") or {}
    image_settings = processor.get("image_processor")
    if image_settings and not (folder / "preprocessor_config.json").exists():
        write_json(folder / "preprocessor_config.json", image_settings)


def _write_with_batch_axis(vision_encoder: Path, new: Path) -> None:
    """Write the vision encoder with a batch axis on its output. Ours gives the features of one image, with none."""
    import numpy as np
    import openvino
    from openvino import opset13 as ops

    model = openvino.Core().read_model(vision_encoder)
    features = ops.unsqueeze(model.get_results()[0].input_value(0), np.array([0]))
    features.output(0).get_tensor().set_names({"last_hidden_state"})
    batched = openvino.Model([features], model.get_parameters())
    openvino.save_model(batched, new, compress_to_fp16=False)


def _write_with_anchored_positions(decoder: Path, new: Path) -> None:
    """Write a decoder that corrects its position_ids by its mask. It shares the weight file if that is unchanged.

    OpenVINO GenAI 2026.4 numbers Gemma 3's prompt from 1 and its reply from 0, so two tokens share a position.
    """
    import openvino

    from exportgate.make.rewrites.openvino_ir import anchor_positions

    model = openvino.Core().read_model(decoder)
    anchor_positions(model)
    openvino.save_model(model, new, compress_to_fp16=False)

    weights = decoder.with_suffix(".bin")
    copy = new.with_suffix(".bin")
    if filecmp.cmp(weights, copy, shallow=False):
        copy.unlink()
        os.link(weights, copy)


def _link(graph: Path, new: Path) -> None:
    """Give a graph and its weights a second name, without copying them."""
    for suffix in (".xml", ".bin"):
        os.link(graph.with_suffix(suffix), new.with_suffix(suffix))
