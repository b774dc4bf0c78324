"""Exports the clean models, plants faults in copies of them, and runs the gate on those."""

import json
import shutil

from exportgate.tasks import MINIATURE_TASKS, TASKS, TEXT_GENERATION
from tests import gate
from tests.catalogue.backends import is_foreign
from tests.catalogue.serving_faults import CLIENTS

REAL = {
    "distilgpt2": "distilbert/distilgpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "flan-t5-small": "google/flan-t5-small",
}


def task_of(miniature):
    """The task that a miniature's name has after a plus, or else that of its type."""
    model_type, _, suffix = miniature.partition("+")
    return suffix if suffix in TASKS else MINIATURE_TASKS.get(model_type, TEXT_GENERATION)


def entry(model, targets):
    """After a plus, a miniature's name may have its task, or `inputs`."""
    source = f'source = "{REAL[model]}"' if model in REAL else f'miniature = "{model.partition("+")[0]}"'
    source += '\ninputs = "inputs.txt"' * model.endswith("+inputs")
    source += f'\ntask = "{task}"' if (task := model.partition("+")[2]) in TASKS else ""
    return f"[models.'{model}']\n{source}\ntargets = {json.dumps(sorted(targets))}\n"


def prepare(folder, store, planted):
    """Write a matrix with a cell for each (model, fault)."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "inputs.txt").write_text("A rule follows: " + "~" * 12)
    models = dict.fromkeys(model for model, _ in planted)
    foreign = [(model, fault) for model, fault in planted if is_foreign(fault)]
    bases = {model: {fault.base for other, fault in foreign if other == model} for model, _ in foreign}
    if bases:
        gate.write_matrix(folder, "".join(entry(model, targets) for model, targets in bases.items()))
        clean = gate.run(folder, f"--store={store}", "-k", "test_signature")
        assert clean.code == 0, clean.output
    text = ""
    for model in models:
        text += entry(model, [fault.name for other, fault in planted if other == model and not is_foreign(fault)])
        for fault in (fault for other, fault in foreign if other == model):
            copy = folder / "planted" / model / fault.name
            shutil.rmtree(copy, ignore_errors=True)
            fault.plant(folder / clean.cells[f"{model}/{fault.base}"]["artifact"]["path"], copy)
            text += f'artifacts.{fault.name}.path = "planted/{model}/{fault.name}"\n'
            if fault.check.startswith("test_client"):
                text += f'artifacts.{fault.name}.clients = ["{CLIENTS[fault.base]}"]\n'
            # A miniature has no default budgets. This is that of 8 bits.
            text += f"budgets.{fault.name}.max_kl = 0.02\n" * (fault.check == "test_runtime_defaults")
    gate.write_matrix(folder, text)
    gate.use_backends(folder, "tests.catalogue.backends")


def only_expected(planted):
    """A -k expression for the one check that each fault must fail."""
    return " or ".join(f"{fault.check}[{model}/{fault.name}]" for model, fault in planted)
