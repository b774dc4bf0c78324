"""The libraries that run an exported graph. A runtime knows only named arrays in and out.

base.py              `Runtime`, `Session` and `Loading`: what a backend provides
onnxruntime.py       ONNX Runtime on the CPU
openvino.py          OpenVINO on the CPU
onnxruntime_cuda.py  ONNX Runtime's CUDA provider
tensorrt.py          TensorRT, and TensorRT for RTX
on_device.py         what the two GPU runtimes share: outputs that stay in a GPU's memory
cuda.py              NVIDIA's driver: whether there is a GPU, and its memory

Each imports its library only inside the methods that run in a worker, so collection imports none.
PyTorch, as the runtime of artifacts that are only weights, is in `models/pytorch/runtime.py`.
"""
