"""Calibrated and mixed-precision weights."""
