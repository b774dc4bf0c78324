"""The checks whose figures the reports read. Stored reports know a check only by its name, so these are names."""

from enum import StrEnum


class Role(StrEnum):
    """The check that has a role says so in its `@claim`, which makes sure that the name is its own."""

    PLAIN_INPUT = "test_prompt"
    SCORE = "test_within_budget"
    OWN_SCORE = "test_own_inputs_within_budget"
    SERVED_SCORE = "test_same_model"
    SERVED_OWN_SCORE = "test_same_model_on_own_inputs"
    CLIENTS = "test_client_loads"
    LATENCY = "test_latency"
    GROWTH = "test_no_worse"
    SCORE_DROP = "test_no_score_drop"
    DRIFT = "test_drift"
    SLOWDOWN = "test_no_slowdown"
