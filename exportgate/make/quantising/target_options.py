"""The options of the calibrated targets. Collection imports this, so it must not import torch or a runtime."""

from exportgate.make.target import Option

# Calibration stops once the average weight has met this many tokens.
CALIBRATED = {"calibration_tokens": Option(8192, int)}
FOUR_BITS = {
    **CALIBRATED,
    # If false, each weight is rounded to the nearest step, and the other options do not apply.
    "calibrate": Option(True, bool),
    "group_size": Option(32, int, (32, 64, 128)),
    # With 8, a tied head and the most sensitive matrices have 8 bits. With 4, every matrix that can has 4.
    "head_bits": Option(8, int, (4, 8)),
    "zero_points": Option(True, bool),
    # If set, the mix is the one that loses least within this size, whatever `group_size` and `head_bits` say.
    "size_mb": Option(None, float),
}
