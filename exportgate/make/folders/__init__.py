"""The files that an export's folder gets beside its graphs, so that serving libraries load it as it is.

- `equipping.py`: the way in. It decides which of the following a folder gets.
- `tokenizer_config.py`: respells tokenizer_config.json where a library would misread it.
- `genai_config.py`: genai_config.json, for onnxruntime-genai.
- `openvino_tokenizers.py`: the tokenizer as graphs, for OpenVINO GenAI.
- `openvino_layouts.py`: the subfolder that OpenVINO GenAI's pipelines for speech and for images load.
- `readme.py`: the README, with the lines that serve the folder.
- `local_paths.py`: takes paths of the machine that saved the checkpoint out of the settings.
"""
