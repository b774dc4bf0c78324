"""An artifact's README: for each library that takes the folder, the few lines that serve it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from exportgate.make.target import Job, Target
from exportgate.models.clients import CLIENTS, onnxruntime_genai, openvino_genai, optimum, sentence_transformers
from exportgate.pipelines.items import QuestionItem, TextPairItem
from exportgate.sources.config_files import read_json
from exportgate.tasks.cross_encoders import is_cross_encoder
from exportgate.tasks.heads.sentence_modules import SentenceModules, settings_of
from exportgate.tasks.modalities.text import OF_PAIRS

README = "README.md"
# What stands above this line is written again with each verdict.
SERVING = "<!-- exportgate: serving -->"
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("exportgate"), trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
)


def readme(target: Target, job: Job, files: Mapping[str, Path], lack: str) -> str:
    """`lack` is why OpenVINO GenAI cannot load it."""
    folder, task, facts, suffix = job.folder, job.source.task.name, job.source.facts, target.runtime.suffix
    config, tokenizer = (read_json(folder / name) or {} for name in ("config.json", "tokenizer_config.json"))
    engine = next((file.parent for file in folder.glob(f"**/{openvino_genai.TOKENIZERS[0]}.xml")), None)
    plain = bool(config and files) and job.options.get("cache") is not False and not job.options.get("static_shape")
    heads, _, width = (facts.decoder and not facts.encoder and facts.decoder.cache.get("0.key")) or (0, 0, 0)
    loads = {
        "onnxruntime-genai": (folder / onnxruntime_genai.CONFIG).is_file(),
        "openvino-genai": engine is not None,
        "optimum": not (facts.decoder and facts.decoder.replaces_state),
        "sentence-transformers": task != "text-classification" or (len(facts.labels) == 1 and _reads_pairs(job)),
    }
    suits = (name for name, each in CLIENTS.items() if plain and suffix in each.suffixes and task in each.tasks)
    clients = [name for name in suits if loads[name]]
    return _TEMPLATES.get_template("artifact.md").render(
        target=target.name,
        marker=SERVING,
        text=_text_settings(job, tokenizer) if facts.encoder and facts.encoder.reads_tokens else None,
        task=task,
        clients={name: " ".join(f'"{each}"' for each in CLIENTS[name].packages) for name in clients},
        suffix=suffix,
        graphs=[file.name for file in files.values()] or sorted(file.name for file in folder.glob(f"*{suffix}")),
        lack=lack,
        chat=bool(tokenizer.get("chat_template")) or (folder / "chat_template.jinja").is_file(),
        generates=bool(facts.decoder),
        switch=facts.decoder.recomputes_past if facts.decoder else None,
        genai_switch=onnxruntime_genai.ROPE_SWITCH,
        engine_folder=engine and engine.relative_to(folder).as_posix(),
        pipeline=openvino_genai.PIPELINES.get(task),
        optimum_class=optimum.class_name(task, config) if "optimum" in clients else None,
        processor=optimum.processor_name(task),
        mending=heads and optimum.cache_mending(config, heads, width),
        sentence_class=sentence_transformers.CLASSES.get(task),
        backend=sentence_transformers.BACKENDS.get(suffix),
        auto_class=job.source.task.auto_classes[0],
    )


def _reads_pairs(job: Job) -> bool:
    """Return whether the model takes two texts as one input, as rerankers and models of entailment do."""
    facts = job.source.facts
    if job.source.task.name == "text-classification":
        return is_cross_encoder(job.checkpoint.folder) or any(map(OF_PAIRS.search, facts.labels))
    return isinstance(facts.samples.builtin[0], TextPairItem | QuestionItem)


def _text_settings(job: Job, tokenizer: Mapping[str, Any]) -> dict[str, object]:
    """How the source reads a text. tokenizer.json may cut at another length than the model's, or at none."""
    facts, embeds = job.source.facts, job.source.task.name == "feature-extraction"
    own = settings_of(job.folder).get("max_seq_length") if embeds else None
    stated = [size for size in (own or tokenizer.get("model_max_length"), facts.max_length) if size and size < 1e9]
    modules = SentenceModules.read(job.checkpoint.folder) if embeds else None
    texts = [(modules.prompt if modules else "") + text for text in ("Hello", "Good morning")]
    question, passage = "When does the ferry leave?", "The ferry leaves at nine."
    given = f"{[question]}, {[passage]}" if _reads_pairs(job) else ascii(texts)
    given = f"[text.lower() for text in {given}]" if modules and modules.lower_case else given
    cut = f", truncation=True, max_length={int(min(stated))}" if stated else ""
    output = "sentence_embedding" if modules and modules.stated else job.source.task.pipeline.stages[0].output
    return {"given": given, "cut": cut, "output": output}
