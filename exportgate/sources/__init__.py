"""Finds, identifies and loads the checkpoint that an export is held against.

A *companion* is a file that goes with the weights: a tokenizer, a processor or settings. A *part* is a group of files
with a digest of its own, such as "weights" or "tokenizer". A parameter named `code` is `trust_remote_code`.

A checkpoint and its files:

- `checkpoint.py`: the `Checkpoint` type, which files of a folder belong to one, and digests of their bytes.
- `contents.py`: digests of what those files hold, which saving them again does not change.
- `config_files.py`, `tensor_files.py`, `licences.py`: readers of JSON files, safetensors files and model cards.
- `timm_checkpoints.py`: recognises a checkpoint that timm saved.
- `recording_file.py`: the archive that `exportgate record` writes, which stands in for a checkpoint.
- `free_space.py`: checks that memory and disk will suffice.

The Hugging Face hub:

- `hub_listing.py`: lists a revision's files, online or from the cache. `hub_errors.py` words the hub's failures.
- `hub.py`: downloads a checkpoint.
- `hub_exports.py`: addresses and downloads exports that others made. `variants.py` groups their graphs by name,
  in a local folder too.

Loading, which needs PyTorch and so runs in a worker:

- `pretrained.py`: loads the config, the model and the tokenizer with transformers, and copies the companion files.
- `streaming.py`: keeps a large model's weights on disk while it is loaded.
- `adapter_files.py`, `adapter_loading.py`, `adapter_merging.py`: read, apply and merge a PEFT adapter.
- `quantised/`: makes an fp32 copy of a checkpoint that is stored quantised.
- `older_transformers.py`: rewrites a checkpoint's settings so that transformers 4 reads them correctly.
"""
