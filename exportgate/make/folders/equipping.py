"""Adds the files that serving libraries need to an export's folder. No file that its exporter wrote is replaced."""

import filecmp
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from exportgate.core.files import write_json, write_text
from exportgate.make.folders.openvino_layouts import vision_language, whisper
from exportgate.make.folders.openvino_tokenizers import Converted
from exportgate.make.folders.readme import README, SERVING, readme
from exportgate.make.target import Job, Target
from exportgate.models.clients import onnxruntime_genai, openvino_genai
from exportgate.sources.config_files import read_json
from exportgate.tasks import TEXT_GENERATION

# optimum prefers this file to our two.
MERGED = "decoder_model_merged.onnx"


def equip(target: Target, job: Job, tokenizers: Converted) -> None:
    from exportgate.sources.pretrained import load_tokenizer

    folder, source, suffix = job.folder, job.source, target.runtime.suffix
    if (folder / README).is_file() and SERVING.encode() in (folder / README).read_bytes():
        (folder / README).unlink()
    for name in (MERGED, onnxruntime_genai.CONFIG) if job.parent else ():
        # An exporter that starts from a copy of its parent's folder has these, and they describe other graphs.
        if (old := job.made_from / name).is_file() and (folder / name).is_file() and filecmp.cmp(old, folder / name):
            (folder / name).unlink()
    files = source.task.pipeline.find_files(folder, suffix)
    if files and suffix in (".onnx", ".xml") and (folder / "config.json").is_file():
        tokenizer = load_tokenizer(folder, job.checkpoint.trust_remote_code)
        _Folder(job, files, tokenizer).equip(tokenizers)
    if not (folder / README).exists():
        write_text(folder / README, readme(target, job, files, tokenizers.lack))


@dataclass(frozen=True)
class _Folder:
    job: Job
    files: Mapping[str, Path]
    tokenizer: Any

    def equip(self, tokenizers: Converted) -> None:
        folder, pipeline = self.job.folder, self.job.source.task.pipeline
        self._tokenizer_config()
        if pipeline.decoder and not (folder / "generation_config.json").exists():
            self._generation_config()
        if self.files["model"].suffix == ".xml":
            self._for_openvino_genai(tokenizers.folder)
        elif "cross" in self.files and not (folder / MERGED).exists():
            from exportgate.make.rewrites.merged_decoder import merge_decoder

            merge_decoder(self.files["model"], self.files["cross"], folder / MERGED)
        elif pipeline.decoder and len(self.files) == 1 and not (folder / onnxruntime_genai.CONFIG).exists():
            from exportgate.make.folders.genai_config import genai_config

            if config := genai_config(self.files["model"], self.job.source, self.tokenizer):
                write_json(folder / onnxruntime_genai.CONFIG, config)

    def _tokenizer_config(self) -> None:
        """Other words for the same tokenizer, where a library would misread the source's."""
        config = read_json(file := self.job.folder / "tokenizer_config.json") or {}
        mended = dict(config)
        generates = self.job.source.task.name == TEXT_GENERATION
        # With no class named, as in GPT-2's folder, onnxruntime-genai takes the vocabulary for another kind.
        if generates and self.tokenizer and not config.get("tokenizer_class"):
            mended["tokenizer_class"] = type(self.tokenizer).__name__
        # optimum runs on transformers 4, which does not know these two of release 5's.
        if mended.get("tokenizer_class") == "TokenizersBackend":
            mended["tokenizer_class"] = "PreTrainedTokenizerFast"
        if isinstance(config.get("extra_special_tokens"), list):
            mended["additional_special_tokens"] = mended.pop("extra_special_tokens")
        # onnxruntime-genai adds an end token to every prompt if the post-processor so much as lists one.
        after = (read_json(file.with_name("tokenizer.json")) or {}).get("post_processor")
        if generates and after and f"{self.tokenizer.eos_token!r}" in str(after):
            first, *_, last = self.tokenizer("a b")["input_ids"]
            mended["add_bos_token"] = first == self.tokenizer.bos_token_id
            mended["add_eos_token"] = last == self.tokenizer.eos_token_id
        if mended != config:
            write_json(file, mended)

    def _generation_config(self) -> None:
        """The engines do not look in config.json for the end tokens."""
        from transformers import GenerationConfig

        from exportgate.sources.config_files import model_config

        known = vars(GenerationConfig()).keys() - {"transformers_version"} | {"forced_decoder_ids"}
        given = {name: value for name, value in (model_config(self.job.folder) or {}).items() if name in known}
        write_json(self.job.folder / "generation_config.json", given)

    def _for_openvino_genai(self, tokenizers: Path | None) -> None:
        home = self.job.folder
        if tokenizers is None:
            return
        if lay_out := whisper if "cross" in self.files else vision_language if "vision" in self.files else None:
            shutil.rmtree(home := home / openvino_genai.SUBFOLDER, ignore_errors=True)
            home.mkdir()
            for file in (*self.job.folder.glob("*config.json"), *self.job.folder.glob("chat_template.*")):
                shutil.copyfile(file, home / file.name)
            lay_out(self.files, home)
        for file in tokenizers.glob("openvino_*"):
            if not (home / file.name).exists():
                shutil.copyfile(file, home / file.name)
