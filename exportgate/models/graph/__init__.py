"""The loop that feeds a probe to a set of graphs. Ports, wiring and state slots are its private business."""
