"""Tracing a checkpoint into ONNX graphs with torch.export."""
