"""A model's stages, what is known about a checkpoint, and the probes that its stages can be fed.

- `pipeline.py` names the stages of each kind of model, and the traits of an export.
- `facts.py` holds what loading a checkpoint shows, and `facts_json.py` reads that back from the store.
- `probe.py` is a fixed input. Its encoder's part is some `items.py`, and its decoder's a `token_plan.py`.
- `image_tokens.py` puts images among a decoder's tokens.
- `gold.py` has the right answers that may come with the user's inputs.
- `transforms.py` has the functions that an export may have baked in after an output.
- `module_facts.py` is what is known of a user's own module, and `module_feeds.py` makes its inputs from its samples.
- `calling.py`, `vision_calling.py` and `module_calling.py` run each stage in PyTorch. They alone import torch.
"""
