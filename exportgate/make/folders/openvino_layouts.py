"""Our graphs for sound and for images, laid out in another folder as OpenVINO GenAI's pipelines take them."""

import filecmp
import os
from collections.abc import Mapping
from pathlib import Path

from exportgate.core.files import write_json
from exportgate.sources.config_files import read_json


def whisper(files: Mapping[str, Path], home: Path) -> None:
    import openvino

    from exportgate.make.rewrites.openvino_ir import keep_cross_inside

    decoder, cross = (openvino.Core().read_model(files[role]) for role in ("model", "cross"))
    keep_cross_inside(decoder, cross)
    openvino.save_model(decoder, home / files["model"].name, compress_to_fp16=False)
    _link(files["encoder"], home / files["encoder"].name)


def vision_language(files: Mapping[str, Path], home: Path) -> None:
    import numpy as np
    import openvino
    from openvino import opset13 as ops

    tower = openvino.Core().read_model(files["vision"])
    # The engine wants a batch of images, and ours is for one.
    features = ops.unsqueeze(tower.get_results()[0].input_value(0), np.array([0]))
    features.output(0).get_tensor().set_names({"last_hidden_state"})
    batched = openvino.Model([features], tower.get_parameters())
    openvino.save_model(batched, home / "openvino_vision_embeddings_model.xml", compress_to_fp16=False)
    _link(files["embed"], home / "openvino_text_embeddings_model.xml")
    if (read_json(home / "config.json") or {}).get("model_type") == "gemma3":
        _write_with_anchored_positions(files["model"], home / "openvino_language_model.xml")
    else:
        _link(files["model"], home / "openvino_language_model.xml")
    # transformers 5 keeps these inside the processor's file, where the engine does not look.
    pixels = (read_json(home / "processor_config.json") or {}).get("image_processor")
    if pixels and not (home / "preprocessor_config.json").exists():
        write_json(home / "preprocessor_config.json", pixels)


def _write_with_anchored_positions(decoder: Path, new: Path) -> None:
    """OpenVINO GenAI 2026.4 numbers Gemma 3's prompt from 1 and its reply from 0, so two tokens share a position."""
    import openvino

    from exportgate.make.rewrites.openvino_ir import anchor_positions

    model = openvino.Core().read_model(decoder)
    anchor_positions(model)
    openvino.save_model(model, new, compress_to_fp16=False)
    weights, copy = decoder.with_suffix(".bin"), new.with_suffix(".bin")
    if filecmp.cmp(weights, copy, shallow=False):
        copy.unlink()
        os.link(weights, copy)


def _link(graph: Path, new: Path) -> None:
    for suffix in (".xml", ".bin"):
        os.link(graph.with_suffix(suffix), new.with_suffix(suffix))
