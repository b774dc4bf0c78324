"""Does the work of a cell: makes its artifact, and runs the requests of its plan. It judges nothing.

A cell goes through these steps:

    steps.py            prepare the model, build the target, open the artifact
    head_start.py       meanwhile, have the reference answer the probes that the target promises
    starting.py         draw the probes, make the plan, and have the reference answer its part of it

A server's cell is not built or drawn for. `connecting.py` starts it, and `server_timing.py` times it.

`executor.py` then runs every request, by handing it to one of:

    loaded_models.py    the reference, the artifact and the serving libraries, each in a worker
    stored_answers.py   the reference's answers, which outlive the run; answer_files.py has the file of each
    answering.py        how the reference's worker works through its requests
    file_reader.py      weights, settings and tokenizers, which are read from files
    timings.py          time and memory, with the machine to itself

Parts of the steps
    run_config.py          what all the cells of a run share
    room.py                whether a target fits this machine's memory, GPU and disk
    checkpoints.py         from a source to a checkpoint on this machine
    adapters.py            merges a PEFT adapter into its base
    prepared_model.py      a checkpoint's task and facts
    building.py            makes our own exports, unless the store has them
    foreign.py             finds an export that was made elsewhere
    opening.py             reads the graphs of either kind, and wires them
    provenance.py          what an artifact was made from and is checked with
    drawing.py             makes the probes

Parts of running a request
    serving_libraries.py   starts a client on an artifact
    folder_settings.py     reads tokenizers, processors and generation settings
    weight_studies.py      the readings of weights that need a loaded checkpoint
    timed_models.py        what a timing worker loads
    baseline_artifact.py   finds or rebuilds a baseline's artifact, to time it

With a recording in place of the source
    recorder.py            `exportgate record`, which asks the source what `recorded_requests.py` lists
    recorded_model.py      unpacks a recording, in place of preparing a model
    recorded_answers.py    the answers in it, in place of the stored ones

Beside the checks
    handles.py             the `runner` and `reference` of a user's own test
    racing.py              times a model's artifacts against each other, after its last cell
    verdict_key.py         the digests by which --reuse-verdicts tells that nothing has changed
"""
