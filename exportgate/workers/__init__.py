"""The processes that hold models, so that a crash or a hang costs one cell and pytest's own process stays small.

worker.py        a worker as pytest's process sees it: start it, call functions in it, end it
serve.py         the loop inside a worker
preload.py       what the server that workers are forked from imports, once
interpreter.py   a worker in a new interpreter, for a GPU, a client, or a measurement of memory
forking.py       copies of a worker, which share out small jobs
wire.py          how messages between processes are pickled
telemetry.py     turns off the libraries' telemetry, when it is imported
"""
