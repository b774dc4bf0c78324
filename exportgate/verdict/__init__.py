"""From the outcomes of a cell's checks to its verdict, the exit code, and the build that gets the link."""
