"""The claims about a cell against its entry in a baseline.

presence.py         it still has its checks, its ports and its limits
growth.py           its size and its loss have not grown
retrain_score.py    the model itself scores as well as it did against the user's labels
drift.py            it answers as it did, with `changed_answers.py` and `drift_examples.py`
slowdown.py         it is no slower
snapshot.py         what a baseline keeps of a cell
common_inputs.py    which of today's inputs the baseline has, and whether those are enough
"""
