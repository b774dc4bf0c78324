"""The claims about a cell against its entry in a baseline.

presence.py    it still has its checks, its ports and its limits
growth.py      its size and its loss have not grown
drift.py       the model itself answers as it did, with `drift_examples.py`
slowdown.py    it is no slower
snapshot.py    what a baseline keeps of a cell, and how its inputs are found again
"""
