"""Everything that answers requests: the PyTorch reference, graphs in a runtime, and serving libraries.

Which file does what:

    base.py          Model, the one interface of them all, and the queries and replies that pass through it
    capabilities.py  what a Model can be asked, which is known before it is loaded
    source.py        a checkpoint with its task and facts, from which the reference and any GraphModel are made
    artifact.py      an export on disk, with what its files show
    graph/           the Model of a set of graphs
    pytorch/         the reference and its twins, and the reading of a checkpoint's facts
    clients/         the Model of each serving library
    http/            the Model of a running server
"""
