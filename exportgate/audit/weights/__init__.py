"""The matrices read back from an artifact, and matched by value to the checkpoint's."""
