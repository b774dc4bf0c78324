"""Faults planted in the settings beside a graph. tests/test_settings.py has more, on folders alone."""

from pathlib import Path

from tests.catalogue import surgery
from tests.catalogue.registry import files, rewrite


@files(23, "test_generation_settings", "llama", "smollm2")
def stop_string_added(source, folder):
    """Generation now stops at a blank line."""
    rewrite(source, folder, "generation_config.json", lambda values: values.update(stop_strings=["\n\n"]))


@files(23, "test_tokenizer", "bert")
def truncation_baked(source, folder):
    """tokenizer.json cuts every text at 32 tokens."""
    cut = {"direction": "Right", "max_length": 32, "strategy": "LongestFirst", "stride": 0}
    rewrite(source, folder, "tokenizer.json", lambda values: values.update(truncation=cut))


@files(23, "test_tokenizer", "vit")
def labels_reordered(source, folder):
    """id2label is in the opposite order."""

    def reverse(values):
        values["id2label"] = dict(enumerate(reversed(values["id2label"].values())))

    rewrite(source, folder, "config.json", reverse)


@files(23, "test_tokenizer", "llama", "smollm2")
def tool_results_dropped(source, folder):
    """The chat template leaves out what a tool returned."""
    surgery.copy(source, folder)
    file = next(filter(Path.exists, (folder / "chat_template.jinja", folder / "tokenizer_config.json")))
    file.write_text(file.read_text().replace(" in messages %}", " in messages if message.role != 'tool' %}"))


@files(23, "test_tokenizer", "llama")
def config_id_moved(source, folder):
    """config.json has another bos_token_id."""
    rewrite(source, folder, "config.json", lambda values: values.update(bos_token_id=200))


@files(28, "test_generation_settings", "llama")
def engine_stops_late(source, folder):
    """genai_config.json lacks an end token that generation_config.json beside it has."""
    rewrite(source, folder, "genai_config.json", lambda values: values["model"]["eos_token_id"].pop())


@files(28, "test_generation_settings", "llama")
def engine_context_short(source, folder):
    """genai_config.json allows 20 tokens."""
    rewrite(source, folder, "genai_config.json", lambda values: values["model"].update(context_length=20))
