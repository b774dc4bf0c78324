"""Small things that every layer uses. Nothing here imports another package of ours.

errors.py             the ways in which a check ends without passing, and the wording of a library's error
findings.py           the result of looking for faults without running anything
arrays.py             the types of arrays
limits.py             what an artifact cannot be asked to do
precision.py          the precision that an artifact claims, and the rounding that predicts its error
quantisation_plan.py  the format of each matrix in an artifact of mixed precision
engines.py            runtime settings that several packages need
files.py              reading text files, and writing files atomically
locks.py              repairing a read-write lock's file
digests.py            digests of files, values and code
escaping.py           making users' text safe to show
private.py            keeping users' inputs and paths out of what is published
quantities.py         sizes and counts in words
paused_call.py        a function that stops halfway and goes on later
threads.py            sharing out work on arrays among the cores
hardware.py           this machine's cores, memory and CPU
libraries.py          which libraries are installed
project.py            recognising a project that has our models.toml
"""
