"""From the outcomes of a cell's checks to its verdict. These are pure functions of values.

outcome.py    how one check of one cell ended
decision.py   the only rule for whether a cell passed, and the exit code
linking.py    a build's outcomes over all its runs, and which build gets the link
reusing.py    what `--reuse-verdicts` may keep
roles.py      the checks whose figures the reports read
"""
