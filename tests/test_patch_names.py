"""Export patches find what they replace by name, so each name must still be one of transformers'."""

import ast
from pathlib import Path

import pytest
import torch

from exportgate.core.errors import GateError
from exportgate.make import patches
from exportgate.make.patches.model_parts import find_modules, replace_functions


def names_in(call):
    for argument in call.args:
        for node in argument.keys if isinstance(argument, ast.Dict) else [argument]:
            if isinstance(node, ast.Constant):
                yield node.value


def test_every_patch_names_something_that_transformers_has():
    finders = ("replace_functions", "find_modules", "find_modules_with_layers")
    nodes = [
        node for file in Path(patches.__file__).parent.glob("*.py") for node in ast.walk(ast.parse(file.read_text()))
    ]
    calls = [node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "id", "") in finders]
    names = {name for call in calls for name in names_in(call)}
    assert {"get_vision_position_ids", "Gemma4Model"} <= names
    assert find_modules(torch.nn.Identity(), *names) == []


def test_a_patch_whose_function_has_gone_fails_loudly():
    with pytest.raises(GateError, match=r"replaces a_function_that_has_gone, which transformers .* does not have"):
        replace_functions(torch.nn.Identity(), {"a_function_that_has_gone": print})
