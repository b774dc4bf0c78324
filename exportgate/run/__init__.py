"""Does the work of a cell: makes its artifact, and runs the requests of its plan. It judges nothing.

A cell goes through these steps:

    steps.py            prepare the model, build the target, open the artifact
    head_start.py       meanwhile, have the reference answer the probes that the target promises
    starting.py         draw the probes, make the plan, and have the reference answer its part of it

`executor.py` then runs every request, by handing it to one of:

    loaded_models.py    the reference, the artifact and the serving libraries, each in a worker
    stored_answers.py   the reference's answers, which outlive the run
    file_reader.py      weights, settings and tokenizers, which are read from files
    timings.py          time and memory, with the machine to itself

The other files are parts of the steps: `checkpoints.py` and `prepared_model.py` for the source, `building.py` for our
own exports, `foreign.py` for other people's, and `opening.py` for both.
"""
