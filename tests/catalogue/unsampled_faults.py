"""Faults in what ordinary probes only sample: a few of the weights, and far positions."""

import numpy as np

from exportgate.make.rewrites.grouped_products import grouped_products
from tests.catalogue.registry import graph

ROWS = [201, 202, 333]


def _embedding(p):
    return next(use.node.inputs[0] for use in p.port("input_ids").uses() if use.node.op_type == "Gather")


@graph(21, "test_weights_match", "llama", "bert", "smollm2")
def embedding_rows_wrong(p):
    """Three rows of the embedding are each other's."""

    def rotate(table):
        table[ROWS] = table[np.roll(ROWS, 1)]
        return table

    p.edit_weight(_embedding(p), rotate)


@graph(21, "test_weights_match", "mixtral")
def expert_stale(p):
    """One expert's last matrix is from before a fine-tuning step that moved it by 2%."""

    def move(experts):
        experts[2] += 0.02 * experts.std() * np.random.default_rng(0).standard_normal(experts[2].shape)
        return experts

    p.edit_weight(list(grouped_products(p.model))[-1].stack, move)


@graph(22, "test_far_positions", "llama", "smollm2")
def far_positions_clamped(p):
    """Positions stop growing at 2,000, which is past what probe_length reaches."""
    p.wrap(p.port("position_ids"), lambda positions: p.op("Min", positions, 2000))
