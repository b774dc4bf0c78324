"""How fast an artifact is, and whether it is slower than another.

Times vary more between two loads of one model than between two requests, so the unit of evidence is a round: every
side is loaded afresh, and the sides then take interleaved turns at one request. A *side* here is anything that is
timed against another, such as an artifact, the baseline's artifact or PyTorch. Where *loads* are counted, each is a
round.

In the worker that holds the model:
    workload.py       the request that is timed
    stopwatch.py      times each step of a request
    one_core.py       a clock for two processes that share a core
    yardstick.py      a fixed piece of work, which shows how busy the machine is

In pytest's process:
    interleaving.py   times two sides against each other
    speed_verdict.py  the statistics: when to stop, and whether the new side is slower
    race.py           times several sides, to put them in order
    lock.py           keeps our other work off the machine meanwhile
"""
