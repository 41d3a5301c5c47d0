"""Small quantized checkpoints, packed here with Python's integers, and the float models they stand for."""

import json

import numpy as np
import onnxruntime
import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks.architectures import build, randomized, tiny_config

TOKENS = torch.tensor([[5, 17, 3, 90, 41, 8, 66]])
WIDE = {"hidden_size": 64, "intermediate_size": 64}
FLOAT4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def llama(**settings):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "num_key_value_heads": 2}
    return build("llama", **sizes | settings).requires_grad_(False)


def words(codes, bits):
    """Each row as one long number, with the first code lowest, cut into int32."""
    length = -(-codes.shape[1] * bits // 32) * 4
    numbers = (sum(code << bits * at for at, code in enumerate(row)) for row in codes.long().tolist())
    rows = [np.frombuffer(number.to_bytes(length, "little"), "<i4") for number in numbers]
    return torch.from_numpy(np.stack(rows))


def integers(shape, bits, size, *, symmetric, shuffled=False):
    """Random codes [N, K], scales and zero points [N, groups], each column's group, and the weight."""
    rows, depth = shape
    # Projections of one input have one order, as after a real calibration.
    columns = (
        torch.randperm(depth, generator=torch.Generator().manual_seed(1)) if shuffled else torch.arange(depth)
    )
    groups = columns // size
    codes = torch.randint(1 << bits, shape)
    scales = ((1 + torch.rand(rows, -(-depth // size))) / (1 << bits) / 4).half().float()
    zeros = (
        torch.full(scales.shape, 1 << bits - 1) if symmetric else torch.randint(1, 1 << bits, scales.shape)
    )
    return codes, scales, zeros, groups, (codes - zeros[:, groups]) * scales[:, groups]


def gptq(bits=4, size=32, *, symmetric=False, shuffled=False, version="gptq"):
    def convert(shape):
        codes, scales, zeros, groups, weight = integers(
            shape, bits, size, symmetric=symmetric, shuffled=shuffled
        )
        parts = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T - int(version == "gptq"), bits)}
        return parts | {"scales": scales.T.half(), "g_idx": groups.int()}, weight

    settings = {"bits": bits, "group_size": size, "sym": symmetric, "desc_act": shuffled, "damp_percent": 0.1}
    return convert, {"quant_method": "gptq", "checkpoint_format": version, **settings}


def awq(size=32):
    def interleaved(codes):
        return words(codes.T.unflatten(1, (-1, 4, 2)).transpose(2, 3).flatten(1), 4)

    def convert(shape):
        codes, scales, zeros, _, weight = integers(shape, 4, size, symmetric=False)
        return {
            "qweight": interleaved(codes),
            "qzeros": interleaved(zeros),
            "scales": scales.T.half(),
        }, weight

    return convert, {"quant_method": "awq", "bits": 4, "group_size": size, "version": "GEMM"}


def compressed_settings(layout, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


def compressed(bits=4, size=32, *, symmetric=True, shuffled=False):
    def convert(shape):
        codes, scales, zeros, groups, weight = integers(
            shape, bits, size, symmetric=symmetric, shuffled=shuffled
        )
        parts = {
            "weight_packed": words(codes, bits),
            "weight_scale": scales,
            "weight_shape": torch.tensor(shape),
        }
        parts |= {} if symmetric else {"weight_zero_point": words(zeros.T, bits).T}
        return parts | ({"weight_g_idx": groups.int()} if shuffled else {}), weight

    return convert, compressed_settings(
        "pack-quantized",
        num_bits=bits,
        group_size=size,
        actorder="group" if shuffled else None,
        symmetric=symmetric,
    )


def int8_rows():
    def convert(shape):
        codes, scales, _, _, weight = integers(shape, 8, shape[1], symmetric=True)
        parts = {"weight": (codes - 128).to(torch.int8), "weight_scale": scales, "input_scale": torch.ones(1)}
        return parts, weight

    return convert, compressed_settings("int-quantized", num_bits=8, strategy="channel")


def fp8(tile=None, magnitude=1.0):
    def convert(shape):
        codes = (torch.randn(shape) * 50).to(torch.float8_e4m3fn)
        height, width = tile or shape
        scales = magnitude * (1 + torch.rand(-(-shape[0] // height), -(-shape[1] // width))) / 600
        weight = codes.float() * scales.kron(torch.ones(height, width))[: shape[0], : shape[1]]
        return {"weight": codes} | (
            {"weight_scale_inv": scales} if tile else {"weight_scale": scales[0, 0]}
        ), weight

    return convert, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": tile}


def float4(shape, size):
    """Random bytes of two codes each, and their numbers in blocks."""
    codes = torch.randint(16, shape)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8), FLOAT4[codes].unflatten(-1, (-1, size))


def nvfp4():
    def convert(shape):
        packed, numbers = float4(shape, 16)
        scales = (1 + torch.rand(numbers.shape[:2])).to(torch.float8_e4m3fn)
        parts = {"weight_packed": packed, "weight_scale": scales, "weight_global_scale": torch.tensor([32.0])}
        return parts, (numbers * scales.float()[..., None] / 32).flatten(1)

    return convert, compressed_settings("nvfp4-pack-quantized", num_bits=4, type="float", group_size=16)


def is_projection(name):
    return name.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight"))


def save_quantized(model, folder, layout, *, chosen=is_projection, by_inputs=False, **more):
    """Write the model with random quantized weights, and return the float model that this stands for."""
    convert, settings = layout
    torch.manual_seed(0)
    model.save_pretrained(folder)
    floats = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    stored = dict(floats)
    for name in filter(chosen, floats):
        shape = tuple(stored.pop(name).shape)
        parts, weight = convert(shape[::-1] if by_inputs else shape)
        floats[name] = weight.T.contiguous() if by_inputs else weight
        stored |= {name.removesuffix("weight") + key: part.contiguous() for key, part in parts.items()}
    return write_quantized(model, folder, floats, stored, settings | more)


def save_mxfp4(folder):
    """Write a gpt-oss with its experts in MXFP4, and return the float model that this stands for."""
    config = tiny_config("gpt_oss", num_hidden_layers=1, layer_types=["full_attention"], **WIDE)
    model = randomized(transformers.GptOssForCausalLM(config))
    floats = model.state_dict()
    stored = dict(floats)
    for name in [name for name in floats if name.endswith("_proj")]:
        packed, numbers = float4(stored.pop(name).mT.shape, 32)
        exponents = torch.randint(121, 124, numbers.shape[:-1], dtype=torch.uint8)
        stored |= {f"{name}_blocks": packed.unflatten(-1, (-1, 16)), f"{name}_scales": exponents}
        floats[name] = (numbers * 2.0 ** (exponents[..., None] - 127.0)).flatten(2).mT.contiguous()
    model.save_pretrained(folder)
    return write_quantized(model, folder, floats, stored, {"quant_method": "mxfp4"})


def write_quantized(model, folder, floats, stored, settings):
    save_file(stored, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=settings)
    return type(model).from_pretrained(None, config=model.config, state_dict=floats).requires_grad_(False)


def edit_json(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def edit_tensors(path, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path)


def logits_of(path):
    """What onnxruntime computes for TOKENS, without its own rewrites, which would round the activations."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    ids = TOKENS.numpy()
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
    for value in session.get_inputs()[3:]:
        dtype = np.float16 if "16" in value.type else np.float32
        feeds[value.name] = np.zeros((1, value.shape[1], 0, value.shape[3]), dtype)
    return torch.from_numpy(session.run(["logits"], feeds)[0]).float()


def distance(actual, expected):
    return float((actual - expected).abs().max() / expected.std())
