"""A task's scores on a sample of inputs, and the budgets that they are held to.

`scores.py` turns two sides' answers into metrics with intervals, and `budget_measures.py` pairs each metric with its
limit. Both the judge and the search for a quantisation plan use them, so that the two agree.

`labelled.py` scores one model against the user's labels, and says how a second one differs from it.
"""
