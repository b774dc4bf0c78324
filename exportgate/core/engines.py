"""Settings of the runtimes that exporters, runtimes and clients all name."""

# Left alone, OpenVINO keeps the cache in 8 bits, and rounds the inputs of compressed weights to 8 bits.
# A model's own rt_info can turn those two off.
OPENVINO_OPTIONS = {"KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
# It also computes in bf16 where the CPU has it, which only whoever loads the model can turn off.
EXACT_IN_OPENVINO = {"INFERENCE_PRECISION_HINT": "f32", **OPENVINO_OPTIONS}
