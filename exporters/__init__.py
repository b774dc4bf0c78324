"""One file per way to make an artifact. Each lists its `TARGETS`, and imports its libraries only to export."""
