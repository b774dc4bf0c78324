"""One model on one target: build it, answer it, time it."""
