"""Makes an fp32 copy of a checkpoint that is stored quantised, so that nothing else needs to know its layout.

- `declared.py`: reads the quantization_config in config.json, without importing PyTorch.
- `layouts.py`: for each quant_method, which tensors are packed and how each becomes a matrix.
- `unpacking.py`: the arithmetic that several layouts share.
- `copying.py`: writes the copy, and refuses any tensor that the layout does not account for.
"""
