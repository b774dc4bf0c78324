"""Makes miniatures: real architectures, small, with seeded random weights under which every part of them matters.

- `miniature.py` is the way in. It writes a miniature as a checkpoint.
- `config.py` shrinks any config class, by the tables in `sizes.py` and, for single model types, `type_settings.py`.
- `encoders.py` and `vision_language.py` have the configs of those kinds of model.
- `random_weights.py` draws the weights, and `tuning.py` runs the model to see that they serve.
- `tokenizer.py` has the tokenizer that all miniatures share, and `processors.py` a vision-language model's processor.

To add a model type, try it as it is. If it comes out too large or cannot be built:

- a field whose name means the same size in any class goes in `sizes.py`;
- a causal model's own settings go in `NEEDED` in `type_settings.py`;
- an encoder's go in `_NEEDED` or `_HIERARCHICAL` in `encoders.py`, and a vision encoder's in `vision_language.py`.

Each of those overrides the ones before it. Throughout, a *spread* is the standard deviation of the random weights.
"""
