"""What to check: models.toml (the matrix), and the cells that a command line selects from it.

schema.py           the matrix once it is read: `Matrix`, `ModelEntry`, `Source`, `Foreign`, `Endpoint`, `Cell`
selection.py        from a matrix and a command line to cells
registry.py         the targets that there are: built in, installed, and the user's own
budget_keys.py      the budgets that can be set, and the tasks that each is for

Reading the file:
table.py            typed access to one TOML table, with errors that say what to write
reader.py           the top level, and [models.NAME]
derived.py          [targets.NAME]
artifact_tables.py  [models.NAME.artifacts.NAME], which are exports made elsewhere
endpoint_tables.py  [models.NAME.endpoints.NAME], which are running servers
exports.py          the variants that the path of such an export stands for
target_settings.py  budgets, known_failures and accept_inconclusive, each of which names a target
workload_table.py   workload
recorded_source.py  reference, which is a recording in place of a source
locating.py         whether a source is a folder or a hub id

An export made elsewhere is a `Foreign`. Its path may stand for several *variants*, such as model.onnx and
model_int8.onnx. Each variant is then a cell, and the table that they came from is their *entry*.

A new key of a model is a field of `ModelEntry`, which reader.py allows and reads.
"""
