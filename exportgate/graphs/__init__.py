"""Reading graph files, and the names of their ports."""
