"""How a task's answers are scored against the user's labels. A head names its grader in `Head.grader`.

    base.py        the `Grader` interface, and the `Grades` that it gives
    classes.py     accuracy, macro F1 and each class's recall
    entities.py    entity F1
    spans.py       a question's exact match and F1
    ranking.py     nDCG@10 and recall, for rerankers and embedders
    texts.py       a transcript's error rate, a reply's exact match, and perplexity

A grader works in two steps. `predict` boils each answer down to a short text, its *prediction*, which a baseline keeps.
`grade` scores predictions against today's labels, so that the source, an artifact and a baseline are scored alike.

An input is known by its *index* in `Samples.own`. A *unit* is what counts once in a score: an input, or a query.
"""
