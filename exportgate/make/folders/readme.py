"""An artifact's README: for each library that takes the folder, the few lines that serve it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from exportgate.make.gguf.modelfile import MODELFILE
from exportgate.make.target import Job, Target
from exportgate.models.clients import CLIENTS, onnxruntime_genai, openvino_genai, optimum, sentence_transformers
from exportgate.models.graph.transformers_manifest import MANIFEST as TRANSFORMERS_MANIFEST
from exportgate.pipelines.items import QuestionItem, TextPairItem
from exportgate.pipelines.module_facts import BATCH, ModuleFacts
from exportgate.sources.config_files import read_json
from exportgate.tasks.cross_encoders import is_cross_encoder
from exportgate.tasks.heads.sentence_modules import SentenceModules, settings_of
from exportgate.tasks.modalities.text import OF_PAIRS

README = "README.md"
# This marker in a README starts the part on serving. What stands above it is written again with each verdict.
SERVING = "<!-- exportgate: serving -->"
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("exportgate"), trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
)
# A tokenizer that has no limit states a huge one.
_LONGEST_REAL_LIMIT = 1e9
_EXAMPLE_TEXTS = ("Hello", "Good morning")
_EXAMPLE_QUESTION = "When does the ferry leave?"
_EXAMPLE_PASSAGE = "The ferry leaves at nine."


@dataclass(frozen=True)
class _TextExample:
    """The pieces of Python with which the README's examples read a text as the source does."""

    # The tokenizer's positional arguments.
    given: str
    # Its arguments for truncation, after a comma, or nothing.
    cut: str
    # The name of the output to print.
    output: str


@dataclass(frozen=True)
class _ModuleExample:
    """The ports of a user's own module, as the README's example uses them."""

    # The shape and the type of each input, by its name.
    example: Mapping[str, tuple[tuple[int, ...], str]]
    outputs: list[str]


def readme(target: Target, job: Job, graphs: Mapping[str, Path], why_no_openvino_genai: str) -> str:
    """Return the README's text. `graphs` are the folder's graphs by role."""
    folder = job.folder
    task = job.source.task
    facts = job.source.facts
    suffix = target.runtime.suffix
    config = read_json(folder / "config.json") or {}
    tokenizer_config = read_json(folder / "tokenizer_config.json") or {}

    clients = []
    if config and graphs and target.suits_clients and _has_usual_ports(job):
        clients = _clients_that_load(job, suffix)
    graph_names = [file.name for file in graphs.values()]
    if not graph_names:
        graph_names = sorted(file.name for file in folder.glob(f"*{suffix}"))
    text_example = None
    if facts.encoder and facts.encoder.reads_tokens:
        text_example = _text_example(job, tokenizer_config)

    return _TEMPLATES.get_template("artifact.md").render(
        target=target.name,
        marker=SERVING,
        text=text_example,
        task=task.name,
        clients={name: _pip_arguments(name) for name in clients},
        suffix=suffix,
        graphs=graph_names,
        lack=why_no_openvino_genai,
        chat=bool(tokenizer_config.get("chat_template")) or (folder / "chat_template.jinja").is_file(),
        generates=bool(facts.decoder),
        switch=facts.decoder.recomputes_past if facts.decoder else None,
        genai_switch=onnxruntime_genai.ROPE_SWITCH,
        engine_folder=_openvino_genai_folder(folder),
        pipeline=openvino_genai.PIPELINES.get(task.name),
        optimum_class=optimum.class_name(task.name, config) if "optimum" in clients else None,
        processor=optimum.processor_name(task.name),
        mending=_optimum_cache_correction(job, config),
        sentence_class=sentence_transformers.CLASSES.get(task.name),
        backend=sentence_transformers.BACKENDS.get(suffix),
        auto_class=next(iter(task.auto_classes), None),
        module=_module_example(facts.module, job) if facts.module else None,
        modelfile=_text_of(folder / MODELFILE),
        by_transformers=(folder / TRANSFORMERS_MANIFEST).is_file(),
    )


def _text_of(file: Path) -> str:
    return file.read_text(encoding="utf-8") if file.is_file() else ""


def _module_example(facts: ModuleFacts, job: Job) -> _ModuleExample:
    batch, *size = job.options.get("static_shape") or (1, *facts.usual_size)
    sizes = {BATCH: batch, **facts.sizes_by_name(tuple(size))}
    example = {}
    for name, tensor in facts.inputs.items():
        example[name] = tuple(sizes[side] if isinstance(side, str) else side for side in tensor.axes), tensor.dtype
    return _ModuleExample(example, list(facts.outputs))


def _has_usual_ports(job: Job) -> bool:
    """Return whether the options leave the cache on and the shapes free, as every serving library needs."""
    return job.options.get("cache") is not False and not job.options.get("static_shape")


def _clients_that_load(job: Job, suffix: str) -> list[str]:
    """Return the names of the serving libraries that load the folder as it is."""
    task = job.source.task.name
    facts = job.source.facts
    has_recurrent_state = facts.decoder and facts.decoder.replaces_state
    is_classifier = task == "text-classification"
    is_reranker = is_classifier and len(facts.labels) == 1 and _reads_pairs(job)
    loads = {
        "onnxruntime-genai": (job.folder / onnxruntime_genai.CONFIG).is_file(),
        "openvino-genai": _openvino_genai_folder(job.folder) is not None,
        "optimum": not has_recurrent_state,
        "sentence-transformers": is_reranker or not is_classifier,
    }
    names = []
    for name, loads_it in loads.items():
        if suffix in CLIENTS[name].suffixes and task in CLIENTS[name].tasks and loads_it:
            names.append(name)
    return names


def _pip_arguments(client: str) -> str:
    return " ".join(f'"{package}"' for package in CLIENTS[client].packages)


def _openvino_genai_folder(folder: Path) -> str | None:
    """Return the relative path of the folder that holds the converted tokenizer, which is what the engine loads."""
    tokenizer = next(folder.glob(f"**/{openvino_genai.TOKENIZERS[0]}.xml"), None)
    if tokenizer is None:
        return None
    return tokenizer.parent.relative_to(folder).as_posix()


def _optimum_cache_correction(job: Job, config: Mapping[str, Any]) -> str | None:
    """Return the lines that correct optimum's guess at the shape of a causal model's cache, if it needs any."""
    facts = job.source.facts
    if not facts.decoder or facts.encoder:
        return None
    first_key = facts.decoder.cache.get("0.key")
    if not first_key:
        return None
    heads, _, head_size = first_key
    if not heads:
        return None
    return optimum.cache_mending(config, heads, head_size)


def _reads_pairs(job: Job) -> bool:
    """Return whether the model takes two texts as one input, as rerankers and models of entailment do."""
    facts = job.source.facts
    if job.source.task.name == "text-classification":
        return is_cross_encoder(job.checkpoint.folder) or any(map(OF_PAIRS.search, facts.labels))
    return isinstance(facts.samples.builtin[0], TextPairItem | QuestionItem)


def _text_example(job: Job, tokenizer_config: Mapping[str, Any]) -> _TextExample:
    modules = None
    stated_length = None
    if job.source.task.name == "feature-extraction":
        modules = SentenceModules.read(job.checkpoint.folder)
        stated_length = settings_of(job.folder).get("max_seq_length")
    stated_length = stated_length or tokenizer_config.get("model_max_length")

    output = job.source.task.pipeline.stages[0].output
    if modules and modules.stated:
        output = "sentence_embedding"
    return _TextExample(
        given=_example_input(job, modules),
        cut=_truncation(stated_length, job.source.facts.max_length),
        output=output,
    )


def _example_input(job: Job, modules: SentenceModules | None) -> str:
    """Return, as Python source, the texts that the README's examples give to the tokenizer."""
    if _reads_pairs(job):
        expression = f"{[_EXAMPLE_QUESTION]}, {[_EXAMPLE_PASSAGE]}"
    else:
        prompt = modules.prompt if modules else ""
        expression = ascii([prompt + text for text in _EXAMPLE_TEXTS])
    if modules and modules.lower_case:
        return f"[text.lower() for text in {expression}]"
    return expression


def _truncation(*lengths: int | None) -> str:
    """Return the tokenizer's arguments that truncate at the least of these lengths, or nothing if none is a limit.

    They are spelled out because tokenizer.json may truncate at another length, or at none.
    """
    limits = [length for length in lengths if length and length < _LONGEST_REAL_LIMIT]
    if not limits:
        return ""
    return f", truncation=True, max_length={int(min(limits))}"
