"""What the selected checks will ask, as values. Nothing here loads a model, starts a process or writes a file.

    claims.py         what a check in suites/ declares about itself
    asks.py           the usual things that a claim asks for, each as a function from a Setup to requests
    planning.py       the selected claims' requests, as one list
    setup.py          all that is known of a cell before any check runs
    pairing.py        which reference an artifact is held against
    early_look.py     the few texts on which a very large language model is scored first
    sides.py          the models that can be asked: the reference, the artifact, a serving library
    answers.py        the results of requests, which is all that judging may read
    provenance.py     what an artifact was made from, which a baseline keeps

A request is a frozen value that names one piece of work. `request.py` has the base classes, and the kinds are in:

    probe_requests.py     token ids and tensors, for any side
    query_requests.py     raw text, images and audio, for any side
    source_requests.py    what only the source can say of a serving library's answers
    server_requests.py    text, for a running server
    readings.py           what is read from files, or worked out from the checkpoint
    measurements.py       time and memory, on the requests that `workloads.py` chooses
"""
