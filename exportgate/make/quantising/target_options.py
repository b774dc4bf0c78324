"""The options of the calibrated targets. Collection imports this, so it needs no library."""

from exportgate.make.target import Option

CALIBRATED = {"calibration_tokens": Option(8192, int)}
FOUR_BITS = {
    **CALIBRATED,
    "calibrate": Option(True, bool),
    "group_size": Option(32, int, (32, 64, 128)),
    "head_bits": Option(8, int, (4, 8)),
    "zero_points": Option(True, bool),
    "size_mb": Option(None, float),
}
