"""Adds the files that serving libraries need to an export's folder.

A file that the exporter wrote itself stays, though tokenizer_config.json may be respelled. Throughout, `graphs` are the
folder's graphs by role: "model" is the main one, "cross" gives an encoder-decoder's cross-attention keys and values,
and "vision" is a vision encoder. An "engine" is onnxruntime-genai or OpenVINO GenAI.
"""

import filecmp
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from exportgate.core.files import write_json, write_text
from exportgate.make.folders.openvino_layouts import lay_out_vision_language, lay_out_whisper
from exportgate.make.folders.openvino_tokenizers import Converted
from exportgate.make.folders.readme import README, SERVING, readme
from exportgate.make.folders.tokenizer_config import respell_tokenizer_config
from exportgate.make.target import Job, Target
from exportgate.models.clients import onnxruntime_genai, openvino_genai
from exportgate.sources.config_files import model_config
from exportgate.tasks import TEXT_GENERATION

# The decoder and the cross-attention graph as one file, which optimum prefers to the two.
MERGED = "decoder_model_merged.onnx"


def equip(target: Target, job: Job, tokenizers: Converted) -> None:
    """Add to the job's folder whatever it lacks to be served, and a README that says how to serve it."""
    folder = job.folder
    suffix = target.runtime.suffix
    _remove_inherited_files(job)
    graphs = job.source.task.pipeline.find_files(folder, suffix)
    has_config = (folder / "config.json").is_file()
    if graphs and suffix in (".onnx", ".xml") and has_config and target.suits_clients:
        _add_serving_files(job, graphs, tokenizers)
    if not (folder / README).exists():
        write_text(folder / README, readme(target, job, graphs, tokenizers.why_missing))


def _remove_inherited_files(job: Job) -> None:
    """Remove the serving files that came with a copy of the parent's folder, since they describe its graphs."""
    old_readme = job.folder / README
    if old_readme.is_file() and SERVING.encode() in old_readme.read_bytes():
        old_readme.unlink()
    if job.parent is None:
        return
    for name in (MERGED, onnxruntime_genai.CONFIG):
        original = job.parent / name
        copy = job.folder / name
        if original.is_file() and copy.is_file() and filecmp.cmp(original, copy):
            copy.unlink()


def _add_serving_files(job: Job, graphs: Mapping[str, Path], tokenizers: Converted) -> None:
    from exportgate.sources.pretrained import load_tokenizer

    folder = job.folder
    task = job.source.task
    tokenizer = load_tokenizer(folder, job.checkpoint.trust_remote_code)
    respell_tokenizer_config(folder, tokenizer, is_causal=task.name == TEXT_GENERATION)
    if task.pipeline.decoder:
        _add_generation_config(folder)

    if graphs["model"].suffix == ".xml":
        if tokenizers.folder is not None:
            _add_openvino_genai_files(folder, graphs, tokenizers.folder)
    elif "cross" in graphs:
        _add_merged_decoder(folder, graphs)
    elif task.pipeline.decoder and len(graphs) == 1:
        _add_genai_config(job, graphs["model"], tokenizer)


def _add_generation_config(folder: Path) -> None:
    """Write generation_config.json from config.json, if the folder lacks it.

    The engines look for the end tokens only in this file, and some checkpoints have them only in config.json.
    """
    file = folder / "generation_config.json"
    if file.exists():
        return
    from transformers import GenerationConfig

    known = set(vars(GenerationConfig()))
    known.discard("transformers_version")
    known.add("forced_decoder_ids")
    config = model_config(folder) or {}
    write_json(file, {name: value for name, value in config.items() if name in known})


def _add_merged_decoder(folder: Path, graphs: Mapping[str, Path]) -> None:
    from exportgate.make.rewrites.merged_decoder import merge_decoder

    if not (folder / MERGED).exists():
        merge_decoder(graphs["model"], graphs["cross"], folder / MERGED)


def _add_genai_config(job: Job, graph: Path, tokenizer: Any) -> None:
    from exportgate.make.folders.genai_config import genai_config

    file = job.folder / onnxruntime_genai.CONFIG
    if file.exists():
        return
    if config := genai_config(graph, job.source, tokenizer):
        write_json(file, config)


def _add_openvino_genai_files(folder: Path, graphs: Mapping[str, Path], converted_tokenizer: Path) -> None:
    """Copy the converted tokenizer into the folder that OpenVINO GenAI is to load.

    A causal model is served from the folder itself. Speech and images need another layout, in a subfolder.
    """
    served = folder
    if "cross" in graphs:
        served = _new_subfolder(folder)
        lay_out_whisper(graphs, served)
    elif "vision" in graphs:
        served = _new_subfolder(folder)
        lay_out_vision_language(graphs, served)
    for file in converted_tokenizer.glob("openvino_*"):
        if not (served / file.name).exists():
            shutil.copyfile(file, served / file.name)


def _new_subfolder(folder: Path) -> Path:
    """Make OpenVINO GenAI's subfolder afresh, with copies of the settings in it."""
    subfolder = folder / openvino_genai.SUBFOLDER
    shutil.rmtree(subfolder, ignore_errors=True)
    subfolder.mkdir()
    for file in (*folder.glob("*config.json"), *folder.glob("chat_template.*")):
        shutil.copyfile(file, subfolder / file.name)
    return subfolder
