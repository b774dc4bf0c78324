"""Reads the user's own `inputs` and `calibration`. It loads no model, and opens no image or recording.

    rows.py              the rows of a file: lines of text, JSON lines, or a table
    tables.py            the cells of a CSV or TSV file
    cells.py             a list or an object inside one such cell
    files.py             a file of texts or pairs; the digest of any inputs
    class_labels.py      the classes in a row, as a model spells them
    entity_labels.py     a row's tags or spans
    text_labels.py       a row's right answers, or the relevance of its passages
    searches.py          an embedder's queries and passages, each by itself
    folders.py           a folder of images or recordings, with their transcripts or labels
    image_questions.py   questions about images, for a vision-language model

Whatever is not read is counted in a *note*, which the cell's report shows. An input's *origin* is its file and line,
which published reports give in place of its text.

To accept another name for a column, add it to one of the `_FIELDS` tuples: in rows.py if several readers share it.
"""
