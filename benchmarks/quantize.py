"""The script that one would write in torch: `python -m benchmarks.quantize fp8|mxfp4 FOLDER FILE`."""

import sys
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file


def fp8(name, weight):
    if not name.endswith("_proj.weight"):
        return {name: weight}
    blocks = weight.float().view(-1, 128, weight.shape[1] // 128, 128)
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes = (blocks / scales).to(torch.float8_e4m3fn).view(weight.shape)
    return {name: codes, f"{name}_scale_inv": scales[:, 0, :, 0].contiguous()}


def mxfp4(name, weight):
    if not name.endswith("_proj"):
        return {name: weight}
    packed, exponents = [], []
    for expert in weight:
        blocks = expert.T.float().contiguous().unflatten(-1, (-1, 32))
        exponent = (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil()
        steps = torch.bucketize((blocks / exponent.exp2()).abs(), torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]))
        codes = steps.byte() | blocks.signbit().byte() << 3
        packed.append(codes[..., ::2] | codes[..., 1::2] << 4)
        exponents.append((exponent[..., 0] + 127).byte())
    return {f"{name}_blocks": torch.stack(packed), f"{name}_scales": torch.stack(exponents)}


if __name__ == "__main__":
    method, source, dest = sys.argv[1:]
    result = {}
    for path in Path(source).glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118, it is no dict
                result |= globals()[method](key, file.get_tensor(key))
    save_file(result, dest)
