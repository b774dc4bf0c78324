"""Faults planted in real exports, and the exports that they are planted in."""
