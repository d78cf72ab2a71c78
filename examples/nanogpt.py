"""A recipe for nanoGPT, whose names are GPT-2's.

unshard convert out/ckpt.pt served/ --recipe examples/nanogpt.py --config config/
"""

from unshard.recipes import Bias, Drop, Transpose

LINEAR = ("c_attn", "c_proj", "c_fc")


def steps(config):
    return [
        Drop("attn.bias"),  # the causal mask
        *(Bias(name) for name in (*LINEAR, "ln_1", "ln_2", "ln_f")),  # nanoGPT trains without biases by default
        *(Transpose(name) for name in LINEAR),  # GPT-2 stores its matrices as [in, out]
    ]
