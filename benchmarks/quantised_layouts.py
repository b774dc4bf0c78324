"""Packs matrices with each format's own library, and holds our unpacking against that library's.

pip install --no-deps --target build/packers auto-gptq==0.7.1 autoawq==0.2.7.post3 accelerate
pip install --no-deps --target build/packers bitsandbytes compressed-tensors loguru
PYTHONPATH=build/packers python -m benchmarks.quantised_layouts
"""

import importlib.util
import json
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

import torch

from exportgate.sources.quantised.layouts import layout_of
from exportgate.sources.quantised.reading import dequantised


def _part_of(name: str) -> ModuleType:
    """Without the packages above it, which import a GPU's kernels and an older transformers."""
    top, *below = name.split(".")
    folder = (
        Path(importlib.util.find_spec(top).origin).parent if top not in sys.modules else sys.modules[top].__path__[0]
    )
    for depth in range(len(below)):
        package = sys.modules.setdefault(".".join([top, *below[:depth]]), ModuleType(top))
        package.__path__ = [str(Path(folder, *below[:depth]))]
    return import_module(name)


def _rounded(shape, bits, groups):
    """A layer whose weights lie on a grid, with that grid's scales and zero points."""
    grid = shape[0], int(groups.max()) + 1
    scales, zeros = (torch.rand(grid) + 0.5).half().float(), torch.randint(1, 2**bits, grid).float()
    layer = torch.nn.Linear(shape[1], shape[0], bias=False)
    layer.weight.data = (torch.randint(2**bits, shape) - zeros[:, groups]) * scales[:, groups]
    return layer, scales, zeros


def auto_gptq(shape):
    kind = _part_of("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    for bits in (2, 3, 4, 8):
        groups = torch.randperm(shape[1]).int() // 32
        layer, scales, zeros = _rounded(shape, bits, groups)
        settings = {"quant_method": "gptq", "bits": bits, "group_size": 32, "desc_act": True}
        # It stores each zero point less one. The second version differs only in that it does not.
        for version, more in (("gptq", 0), ("gptq_v2", 1)):
            packed, shifted = (kind(bits, 32, shape[1], shape[0], False, weight_dtype=torch.float32) for _ in "ab")
            packed.pack(layer, scales, zeros.clone(), groups)
            shifted.pack(layer, scales, zeros + more, groups)
            stored = packed.state_dict() | {"qzeros": shifted.qzeros}
            yield f"{version}-{bits}", settings | {"checkpoint_format": version}, stored, layer.weight.data


def autoawq(shape):
    layer, scales, zeros = _rounded(shape, 4, torch.arange(shape[1]) // 32)
    kind = _part_of("awq.modules.linear.gemm").WQLinear_GEMM
    packed = kind.from_linear(layer, 4, 32, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    yield "awq", {"quant_method": "awq", "version": "GEMM", "group_size": 32}, packed.state_dict(), layer.weight.data


def bitsandbytes(shape):
    from bitsandbytes import functional, nn

    for kind in ("nf4", "fp4"):
        for twice in (False, True):
            values, state = functional.quantize_4bit(torch.randn(shape), compress_statistics=twice, quant_type=kind)
            stored = {"weight": values} | {f"weight.{name}": part for name, part in state.as_dict(packed=True).items()}
            settings = {"quant_method": "bitsandbytes", "load_in_4bit": True}
            yield kind + "-double" * twice, settings, stored, functional.dequantize_4bit(values, state)
    stored = nn.Linear8bitLt(shape[1], shape[0], bias=False, has_fp16_weights=False).to("cpu").state_dict()
    yield (
        "bnb-int8",
        {"load_in_8bit": True},
        stored,
        functional.int8_vectorwise_dequant(stored["weight"], stored["SCB"]),
    )


def compressed_tensors(shape):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    rows, columns = shape
    groups, blocks = {"strategy": "group", "group_size": 32}, {"strategy": "block", "block_structure": [24, 40]}
    floats, by_group = {"type": "float", "num_bits": 8}, (rows, columns // 32)
    cases = {
        "fp8-tensor": ("float", floats | {"strategy": "tensor"}, (1,)),
        "fp8-channel": ("float", floats | {"strategy": "channel"}, (rows, 1)),
        "fp8-block": ("float", floats | blocks, (-(-rows // 24), -(-columns // 40))),
        "int8": ("int", {"num_bits": 8, "strategy": "channel", "symmetric": False}, (rows, 1)),
        "int8-packed": ("pack", {"num_bits": 8, "strategy": "channel"}, (rows, 1)),
        "int4": ("pack", groups | {"num_bits": 4}, by_group),
        "int4-zeros": ("pack", groups | {"num_bits": 4, "symmetric": False}, by_group),
        "mxfp4": ("mxfp4-pack", groups | {"type": "float", "num_bits": 4, "scale_dtype": torch.uint8}, by_group),
    }
    for name, (form, arguments, grid) in cases.items():
        scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**arguments))
        scales = 2.0 ** torch.randint(-3, 0, grid) if name == "mxfp4" else (torch.rand(grid) + 0.5) / 8
        plain = {"weight": torch.randn(shape), "weight_scale": scales}
        if not scheme.weights.symmetric:
            plain["weight_zero_point"] = torch.randint(-4, 4, grid, dtype=torch.int8)
        compressor = BaseCompressor.get_value_from_registry(f"{form}-quantized")
        stored = compressor.compress(plain, scheme)
        settings = {"quant_method": "compressed-tensors", "format": f"{form}-quantized"}
        settings["config_groups"] = {"group_0": json.loads(scheme.model_dump_json(exclude_none=True))}
        yield f"compressed-{name}", settings, stored, compressor.decompress(stored, scheme)["weight"].float()


def transformers_fp8(shape):
    from types import SimpleNamespace

    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    for name, block in (("fp8-block", (16, 32)), ("fp8-tensor", None)):
        config = FineGrainedFP8Config(weight_block_size=block)
        packed = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({"a.weight": [torch.randn(shape)]})
        stored = {key.removeprefix("a."): part for key, part in packed.items()}
        yield name, json.loads(config.to_json_string(False)), stored, Fp8Dequantize(None).convert(stored)["weight"]


def samples(shape):
    torch.manual_seed(0)
    for library in (auto_gptq, autoawq, bitsandbytes, compressed_tensors, transformers_fp8):
        yield from library(shape)


def main() -> None:
    worst = 0.0
    # Large enough for several blocks of bitsandbytes' scales.
    for name, settings, stored, meant in samples((160, 256)):
        tensors = dequantised({f"layer.{key}": part for key, part in stored.items()}, layout_of(settings))
        ours = {tensor.name: tensor.values for tensor in tensors}
        error = float((ours.pop("layer.weight") - meant).abs().max() / meant.abs().max())
        print(f"{name:24} {error:.1e}", *ours)
        worst = max(worst, error)
    sys.exit(worst > 1e-6)


if __name__ == "__main__":
    main()
