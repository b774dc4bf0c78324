"""Compares what the files beside a graph do with what the source's do. docs/settings.md describes it for users.

Each reader turns one folder into a `Behaviour`: named values, such as the ids of sample texts. `compare` then holds
two of those against each other, so files that are spelled differently and act alike are equal.

To compare one more setting, add a named value to its reader's result. A new reader is called from
`run/folder_settings.py`.

- `behaviour.py`: the `Behaviour` type, and `compare`.
- `tokenization.py`: reads a tokenizer. `tokenizer_samples.py` makes its inputs, and `tokenizer_json.py` opens its file.
- `chat.py`: reads its chat templates. `chat_samples.py` makes their inputs.
- `processor.py`: reads an image processor or an audio feature extractor.
- `vision_processor.py`: reads a vision-language model's processor.
- `generation_settings.py`: reads the settings of `generate`.
- `labels.py`: reads a classifier's labels.
- `sentence_settings.py`: reads the settings of sentence-transformers.
- `exempt.py`: lists the keys that are never compared.

Three more take a file that some loader reads by itself, and return how it differs from the source:

- `model_config.py`: config.json.
- `genai_config.py`: onnxruntime-genai's genai_config.json.
- `second_copies.py`: the files that transformers ignores beside a newer one, such as vocab.txt.

A GGUF file holds all its settings itself. The three files named `gguf_*.py` compare those.
"""

from exportgate.audit.settings.generation_settings import end_tokens

__all__ = ["end_tokens"]
