"""What transformers itself makes of a folder."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load

TOKENS = torch.tensor([[3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8, 9, 7, 9, 3]])


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def tensors_of(folder):
    return {name: t for path in Path(folder).glob("*.safetensors") for name, t in load(path.read_bytes()).items()}


def served(folder, **options):
    """Opens it as the class that its config names, and takes no weight as missing or left over."""
    model_class = getattr(transformers, config_of(folder)["architectures"][0])
    model, report = model_class.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


@torch.no_grad()
def outputs(model):
    config = model.config
    if model.main_input_name == "pixel_values":
        frames = (config.num_frames,) if hasattr(config, "num_frames") else ()
        pixels = torch.randn(1, *frames, 3, config.image_size, config.image_size, generator=torch.Generator())
        return model.eval()(pixels)[0]
    decoder = {"decoder_input_ids": TOKENS} if config.is_encoder_decoder else {}
    return model.eval()(TOKENS, **decoder)[0]


def assert_serves(folder, model):
    torch.testing.assert_close(outputs(served(folder)), outputs(model))
