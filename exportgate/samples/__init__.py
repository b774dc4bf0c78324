"""The built-in samples. Each module names and types what its namesake in data/ holds.

    texts.py                    the text that probes are made of
    task_texts.py               text for the tasks that need names, questions or labels
    judging_texts.py            the text that a language model is scored on
    further_texts.py            names and questions for more inputs, where a score needs a larger sample
    server_texts.py             what a running server is asked
    recordings.py               the speech that a model is scored on
    calibration_texts.py        the text that quantisers calibrate on
    calibration_recordings.py   the speech that they calibrate on
    sample_file.py              reads a TOML file of samples

To change a sample, edit its file in data/. To add a kind, add a key there and read it in the module of the same name.

The names must match: `code_digest` counts data/NAME.toml and data/NAME/ as part of NAME.py, so that whatever was made
from other samples is made again.
"""
