"""Whatever PEFT trained, the merged checkpoint and the unmerged reference both answer as that model did."""

import json
import shutil
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from exportgate.core import libraries
from exportgate.core.errors import GateError
from exportgate.matrix.locating import locate_adapter
from exportgate.matrix.schema import Source
from exportgate.miniatures.tokenizer import make_tokenizer
from exportgate.models.pytorch.loading import load_model
from exportgate.run.checkpoints import resolve
from exportgate.sources.pretrained import load_tokenizer
from exportgate.store.objects import Store
from exportgate.tasks import TASKS
from exportgate.tasks.inference import infer_task

pytestmark = pytest.mark.exports

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
ROWS = len(make_tokenizer())
CAUSAL, CLASSIFIER = transformers.AutoModelForCausalLM, transformers.AutoModelForSequenceClassification
BASES = {
    "tied": lambda: CAUSAL.from_config(transformers.LlamaConfig(**SIZES, vocab_size=ROWS, tie_word_embeddings=True)),
    "untied": lambda: CAUSAL.from_config(transformers.LlamaConfig(**SIZES, vocab_size=ROWS)),
    "wide": lambda: CAUSAL.from_config(transformers.LlamaConfig(**SIZES | {"hidden_size": 64}, vocab_size=ROWS)),
    "gpt2": lambda: CAUSAL.from_config(transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=ROWS)),
    "bert": lambda: transformers.BertModel(transformers.BertConfig(**SIZES, vocab_size=ROWS)),
    "masked": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SIZES, vocab_size=ROWS)),
}


class Here:
    """A launcher that runs its work in this process."""

    def run(self, doing, function, *arguments):
        return function(*arguments)

    def tell(self, message):
        pass


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    for name, make in BASES.items():
        torch.manual_seed(0)
        make().save_pretrained(folder / name)
        make_tokenizer().save_pretrained(folder / name)
    return folder


def train(base, folder, config, loader=CAUSAL, added=0, size=0.1, saving=None, **options):
    """Save an adapter for this base in `folder`, and return the PeftModel. Random steps stand in for training."""
    torch.manual_seed(1)
    model = loader.from_pretrained(base, **options)
    if added:
        tokenizer = make_tokenizer()
        tokenizer.add_tokens([f"<new{number}>" for number in range(added)])
        tokenizer.save_pretrained(folder)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = peft.get_peft_model(model, config).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += size * torch.randn_like(weight)
    model.save_pretrained(folder, **(saving or {}))
    return model


def lora(task="CAUSAL_LM", **settings):
    return peft.LoraConfig(task_type=task, r=4, **settings)


def resolved(folder, **details):
    return resolve(Source(folder=folder, **details), None, Store(folder.parent / "store"), Here())


def edit(folder, **values):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | values))


@torch.no_grad()
def assert_answers_as(trained, checkpoint, task, output=0):
    last = trained.get_input_embeddings().weight.shape[0] - 1
    ids = torch.tensor([[2, 40, 41, last, last - 1, 99]])
    for unmerged in (False, True):
        model = load_model(TASKS[task], replace(checkpoint, unmerged=unmerged))
        assert any("peft" in type(module).__module__ for module in model.modules()) == unmerged
        torch.testing.assert_close(model(ids)[0], trained(input_ids=ids)[output], rtol=1e-4, atol=2e-5)


KINDS = {
    "rsLoRA": ("untied", lora(use_rslora=True, lora_alpha=32, rank_pattern={"v_proj": 2}), {}),
    "DoRA": ("untied", lora(use_dora=True, target_modules="all-linear"), {}),
    "PiSSA": ("untied", lora(init_lora_weights="pissa"), {}),
    "IA3": ("untied", peft.IA3Config(task_type="CAUSAL_LM"), {}),
    "Conv1D, pickled": ("gpt2", lora(fan_in_fan_out=True, bias="all"), {"saving": {"safe_serialization": False}}),
    "no task type": ("untied", lora(None), {}),
    "a tied head": ("tied", lora(target_modules=["lm_head", "q_proj"]), {}),
    "a tied embedding": ("tied", lora(target_modules=["embed_tokens"]), {}),
    "a saved head that was tied": ("tied", lora(modules_to_save=["lm_head", "norm"]), {}),
    "added tokens": ("tied", lora(), {"added": 2}),
    "added tokens, trained": ("untied", lora(modules_to_save=["embed_tokens", "lm_head"]), {"added": 2}),
    "trainable tokens": ("tied", lora(trainable_token_indices=[ROWS, ROWS + 1]), {"added": 2}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_answers_as_it_was_trained(bases, tmp_path, kind):
    base, config, options = KINDS[kind]
    trained = train(bases / base, tmp_path / "adapter", config, **options)
    checkpoint = resolved(tmp_path / "adapter")
    assert infer_task(checkpoint) == "text-generation"
    assert_answers_as(trained, checkpoint, "text-generation")
    assert len(load_tokenizer(checkpoint.folder, False)) == ROWS + options.get("added", 0)


def test_the_adapters_chat_template_wins_wherever_it_is_kept(bases, tmp_path):
    folder = tmp_path / "adapter"
    train(bases / "tied", folder, lora())
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}!"
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").unlink()
    file = folder / "tokenizer_config.json"
    settings = json.loads(file.read_bytes())
    file.write_text(json.dumps(settings | {"chat_template": tokenizer.chat_template}))
    assert load_tokenizer(resolved(folder).folder, False).chat_template == tokenizer.chat_template


def test_weights_that_are_still_the_same_stay_tied(bases, tmp_path):
    train(bases / "tied", tmp_path / "adapter", lora(trainable_token_indices=[5]))
    assert "lm_head.weight" not in load_file(resolved(tmp_path / "adapter").folder / "model.safetensors")


@pytest.mark.parametrize(("base", "options"), [("bert", {}), ("tied", {"pad_token_id": 0})])
def test_a_classifier_on_a_bare_base_has_the_adapters_head(bases, tmp_path, base, options):
    trained = train(bases / base, tmp_path / "adapter", lora("SEQ_CLS"), CLASSIFIER, num_labels=5, **options)
    checkpoint = resolved(tmp_path / "adapter")
    assert infer_task(checkpoint) == "text-classification"
    assert_answers_as(trained, checkpoint, "text-classification")
    assert json.loads((checkpoint.folder / "config.json").read_bytes())["pad_token_id"] == 0


def test_a_config_beside_the_adapter_names_its_labels(bases, tmp_path):
    labels = {0: "calm", 1: "cross", 2: "glad"}
    trained = train(bases / "bert", tmp_path / "adapter", lora("SEQ_CLS"), CLASSIFIER, id2label=labels)
    trained.config.save_pretrained(tmp_path / "adapter")
    assert load_model(TASKS["text-classification"], resolved(tmp_path / "adapter")).config.id2label == labels


def test_an_embedder_needs_no_pooler_and_a_classifier_may_not_have_a_random_one(bases, tmp_path):
    trained = train(bases / "masked", tmp_path / "vectors", lora("FEATURE_EXTRACTION"), transformers.AutoModel)
    assert_answers_as(trained, resolved(tmp_path / "vectors"), "feature-extraction")
    train(bases / "masked", tmp_path / "labels", lora("SEQ_CLS"), CLASSIFIER)
    with pytest.raises(GateError, match=r"pooler.*would be random.*modules_to_save"):
        load_model(TASKS["text-classification"], resolved(tmp_path / "labels"))


def test_a_task_may_take_a_part_of_what_was_trained(bases, tmp_path):
    trained = train(bases / "untied", tmp_path / "adapter", lora())
    assert_answers_as(trained.get_base_model().model, resolved(tmp_path / "adapter"), "feature-extraction")


def test_the_base_is_found_wherever_it_is_named(bases, tmp_path, monkeypatch):
    folder = tmp_path / "adapter"
    trained = train(bases / "untied", folder, lora())
    first = resolved(folder)
    shutil.copytree(bases / "untied", tmp_path / "near")
    edit(folder, base_model_name_or_path="./near")
    assert_answers_as(trained, resolved(folder), "text-generation")

    edit(folder, base_model_name_or_path="owner/base", revision="v2")
    given = resolved(tmp_path / "near", adapter=Source(folder=folder))
    assert (given.adapter.trained_on, dict(given.parts)["weights"]) == ("owner/base", dict(first.parts)["weights"])
    cached = {("owner/base", "v2"): bases / "untied", ("owner/tuned", "v1"): folder}
    monkeypatch.setattr(
        "exportgate.run.checkpoints.fetch_checkpoint", lambda source, *_: cached[source.hub_id, source.revision]
    )
    on_hub = resolve(locate_adapter("owner/tuned@v1", tmp_path), None, Store(tmp_path / "store"), Here())
    assert (on_hub.digest, on_hub.adapter.base_name) == (given.digest, "owner/base")

    shutil.copytree(bases / "untied", folder, dirs_exist_ok=True)
    assert_answers_as(trained, resolved(folder), "text-generation")


def test_a_changed_adapter_is_another_checkpoint_and_a_trainers_state_is_not(bases, tmp_path):
    folder = tmp_path / "adapter"
    train(bases / "untied", folder, lora())
    first = resolved(folder)
    (folder / "optimizer.pt").write_bytes(b"moments")
    assert resolved(folder) == first
    edit(folder, lora_alpha=9)
    second = resolved(folder)
    assert second.digest != first.digest
    assert {name for name, _ in set(second.parts) - set(first.parts)} == {"adapter"}


def poison(folder):
    file = folder / "adapter_model.safetensors"
    weights = load_file(file)
    save_file({name: tensor * torch.nan for name, tensor in weights.items()}, file)


def lengthen(folder):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(folder)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: edit(folder, base_model_name_or_path=None), "names no base. Give both, as --model=BASE"),
        (
            lambda folder: edit(folder, base_model_name_or_path="/gone/base"),
            "names the base /gone/base. There is no folder",
        ),
        (lambda folder: edit(folder, base_model_name_or_path=str(folder)), "is its own base"),
        (lambda folder: edit(folder, peft_type="NEWER"), "PEFT cannot read the config"),
        (lambda folder: edit(folder, target_modules=["q_proj"]), "does not fit the base.*v_proj.* has no place there"),
        (lambda folder: (folder / "adapter_model.safetensors").unlink(), "has no adapter_model.safetensors"),
        (lambda folder: (folder / "adapter_model.safetensors").write_text("cut"), "Check that it is a whole file"),
        (poison, "has NaN or infinity in"),
        (lengthen, "the added ones would be random.*save_embedding_layers=True"),
    ],
)
def test_a_spoilt_adapter_is_refused_with_the_cure(bases, tmp_path, spoil, message):
    train(bases / "untied", tmp_path / "adapter", lora())
    spoil(tmp_path / "adapter")
    with pytest.raises(GateError, match=message):
        resolved(tmp_path / "adapter")


@pytest.mark.parametrize("base", ["wide", "gpt2"])
def test_a_wrong_base_is_refused_with_the_right_ones_name(bases, tmp_path, base):
    train(bases / "untied", tmp_path / "adapter", lora())
    with pytest.raises(GateError, match=rf"(?s)does not fit the base \S*{base}:.*which it calls \S*untied"):
        resolved(bases / base, adapter=Source(folder=tmp_path / "adapter"))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), "PROMPT_TUNING adapter, which cannot"),
        (lora(alora_invocation_tokens=[5, 6]), "PEFT cannot merge"),
    ],
)
def test_what_cannot_be_merged_is_refused(bases, tmp_path, config, message):
    train(bases / "untied", tmp_path / "adapter", config)
    with pytest.raises(GateError, match=message):
        resolved(tmp_path / "adapter")


def test_without_peft_the_error_says_what_to_install(bases, tmp_path, monkeypatch):
    train(bases / "untied", tmp_path / "adapter", lora())
    monkeypatch.setattr(libraries, "version", lambda name: None)
    with pytest.raises(GateError, match="pip install 'peft"):
        resolved(tmp_path / "adapter")


def test_a_whole_model_is_no_adapter(bases):
    with pytest.raises(GateError, match=r"has no adapter_config\.json"):
        resolved(bases / "tied", adapter=Source(folder=bases / "untied"))
