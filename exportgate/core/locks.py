"""Repairs read-write locks. filelock keeps each as an SQLite file with nothing in it."""

import os
import sqlite3
from contextlib import closing

from filelock import ReadWriteLock


def mended(lock: ReadWriteLock) -> ReadWriteLock:
    """Return the lock, having emptied its file if that is garbled. Nobody can be holding such a lock."""
    try:
        with closing(sqlite3.connect(lock.lock_file, timeout=0)) as connection:
            connection.execute("PRAGMA schema_version")
    except sqlite3.OperationalError:
        # It is held, or it cannot be opened, which taking it will say.
        pass
    except sqlite3.DatabaseError:
        os.truncate(lock.lock_file, 0)
    return lock
