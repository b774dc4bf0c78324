"""Unpacks a checkpoint that is stored quantised, so that nothing else needs to know its layout.

- `declared.py`: reads the quantization_config in config.json, without importing PyTorch.
- `layouts.py`: for each quant_method, which tensors are packed and how each becomes a matrix.
- `unpacking.py`: the arithmetic that several layouts share.
- `reading.py`: yields the tensors unpacked, and refuses any that the layout does not account for.
- `copying.py`: writes an fp32 copy of a source.
- `skip_lists.py`: holds the config's list of unquantised layers against the layers that really are.
"""
