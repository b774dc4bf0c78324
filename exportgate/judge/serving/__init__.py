"""The claims about an artifact's folder in the libraries that serve it, which we call its clients.

A *case* is one raw input that clients are sent. A client's *engine* is the part of it that runs the graph.

in_clients.py       the claims themselves. Every client is asked, and each fault says whose it is
transcripts.py      all that one client is asked, and what it said
served_inputs.py    its tokens and features against the source's, with `feature_limits.py`
served_answers.py   its replies and outputs against the source's, and if they differ, against the graph's
differences.py      what those two return
"""
