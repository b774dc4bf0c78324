"""The claims about an artifact's files, most of which need no answer from it.

graphs.py          the files are there, valid, and in the precision that is claimed
signature.py       the ports are those that the source and the target imply
weights.py         the weights are the checkpoint's, stored once, and within the size budget
companions.py      the tokenizer, processor and settings beside the graphs behave as the source's
extra_graphs.py    graphs that only serving libraries load answer as the checked ones
"""
