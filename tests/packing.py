"""Packs matrices as each quantiser does. Each function returns the stored tensors and the matrix that they mean."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def words(numbers, bits):
    """Each row as one long integer, cut into 32-bit words."""
    rows = [sum(number << bits * place for place, number in enumerate(row)) for row in numbers.tolist()]
    data = b"".join(row.to_bytes(numbers.shape[1] * bits // 8, "little") for row in rows)
    return torch.frombuffer(bytearray(data), dtype=torch.int32).view(len(rows), -1)


def gptq(shape, bits=4, less=1):
    rows, columns = shape
    groups = torch.randperm(columns) // 32
    values, zeros = torch.randint(2**bits, shape), torch.randint(2**bits, (columns // 32, rows))
    scales = ((0.5 + torch.rand(columns // 32, rows)) * 0.3 / 2**bits).half()
    stored = {"qweight": words(values, bits).T.contiguous(), "qzeros": words((zeros - less) % 2**bits, bits)}
    return stored | {"scales": scales, "g_idx": groups.int()}, ((values.T - zeros[groups]) * scales[groups].float()).T


def awq(shape):
    def packed(numbers):
        return words(numbers.view(len(numbers), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    grid = shape[1] // 32, shape[0]
    values, zeros, scales = torch.randint(16, shape[::-1]), torch.randint(16, grid), (torch.rand(grid) / 32).half()
    matrix = (values.view(grid[0], 32, -1) - zeros[:, None]) * scales[:, None].float()
    return {"qweight": packed(values), "qzeros": packed(zeros), "scales": scales}, matrix.flatten(0, 1).T


def bnb_double(shape):
    """4 bits, whose scales are in turn quantised in blocks of 16."""
    count = shape[0] * shape[1]
    book, codes, outer = torch.randn(16), torch.randint(16, (count,)), torch.rand(count // 64 // 16) / 8
    inner_book, inner = torch.rand(256), torch.randint(256, (count // 64,))
    maxima = (inner_book[inner].view(-1, 16) * outer[:, None]).view(-1, 1) + 0.125
    state = json.dumps({"shape": shape, "blocksize": 64, "nested_blocksize": 16, "nested_offset": 0.125})
    stored = {"absmax": inner.byte(), "quant_map": book, "nested_absmax": outer, "nested_quant_map": inner_book}
    stored["quant_state.bitsandbytes__nf4"] = torch.tensor(list(state.encode())).byte()
    stored = {f"weight.{name}": part for name, part in stored.items()}
    octets = (16 * codes[::2] + codes[1::2]).byte()[:, None]
    return stored | {"weight": octets}, (book[codes].view(-1, 64) * maxima).view(shape)


def bnb_int8(shape):
    values, maxima = torch.randint(-127, 128, shape, dtype=torch.int8), torch.rand(shape[0])
    return {"weight": values, "SCB": maxima, "weight_format": torch.tensor(0).byte()}, values * maxima[:, None] / 127


def compressed_int4(shape):
    values, scales = torch.randint(-8, 8, shape), torch.rand(shape[0], shape[1] // 32) / 32
    stored = {"weight_packed": words(values + 8, 4), "weight_scale": scales, "weight_shape": torch.tensor(shape)}
    return stored, values * scales.repeat_interleave(32, 1)


def fp8_per_tensor(shape):
    values, scale = torch.randn(shape).to(torch.float8_e4m3fn), torch.rand(()) / 4
    return {"weight": values, "weight_scale": scale, "input_scale": torch.rand(())}, values.float() * scale


def fp8(shape, block=(24, 40)):
    """The last blocks are not whole."""
    values = torch.randn(shape).to(torch.float8_e4m3fn)
    scales = (0.5 + torch.rand(-(-shape[0] // block[0]), -(-shape[1] // block[1]))) / 8
    matrix = values.float() * torch.kron(scales, torch.ones(block))[: shape[0], : shape[1]]
    return {"weight": values, "weight_scale_inv": scales}, matrix


def mxfp4_experts(shape):
    experts, inputs, outputs = shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
    powers = torch.randint(-6, -3, codes.shape[:-1])
    blocks = codes[..., ::2] + 16 * codes[..., 1::2]
    matrix = (FP4[codes] * 2.0 ** powers[..., None]).flatten(2).transpose(1, 2)
    return {"_blocks": blocks.to(torch.uint8), "_scales": (powers + 127).to(torch.uint8)}, matrix


def rewrite(source, folder, settings, pack, transposed=False):
    """A quantised copy of a checkpoint, whose layers' matrices are random. Returns the weights that it stands for."""
    shutil.copytree(source, folder)
    torch.manual_seed(0)
    stored, meant = {}, load_file(source / "model.safetensors")
    for name, tensor in meant.items():
        wanted = tensor.dim() == 3 if pack is mxfp4_experts else tensor.dim() == 2 and name.endswith("_proj.weight")
        if not wanted:
            stored[name] = tensor
            continue
        parts, matrix = pack(tensor.shape[::-1] if transposed else tensor.shape)
        stored |= {name.removesuffix("weight") + ending: part for ending, part in parts.items()}
        meant[name] = matrix.T if transposed else matrix
    save_file(stored, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | ({"quantization_config": settings} if settings else {})))
    return meant
