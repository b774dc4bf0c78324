"""The folder artifacts/: immutable objects keyed by what went into them, and the verdicts on them.

objects.py      `Store`, which builds an object or finds it, and the object's manifest
ledger.py       each build's outcomes over all runs, and the link artifacts/MODEL/TARGET to the best build
ledger_file.py  the file that holds a ledger
records.py      reads any of our JSON files against its type and format number

An entry is a folder in one of the store's areas, named as "objects/KEY" or "answers/KEY". A build is an object that
holds an export. Its `needs` are the entries that `exportgate gc` keeps along with it.
"""
