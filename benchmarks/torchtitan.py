"""torchtitan's Llama of 2.2 GB: `python -m benchmarks.torchtitan SOURCE DEST` exports it as its own script does."""

import json
import sys
from pathlib import Path
from unittest.mock import Mock

import torch
import torch.distributed.checkpoint as dcp

from benchmarks.jobs import HIDDEN, VOCABULARY, WIDTH

LAYERS, HEADS = 8, 16
CONFIG = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "tie_word_embeddings": False}
CONFIG |= {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": HIDDEN}
CONFIG |= {"num_hidden_layers": LAYERS, "num_attention_heads": HEADS}


def model_and_adapter():
    sys.path.append(str(Path(sys.prefix, "pretraining")))
    # Its models import its trainer's logging and data loading.
    sys.modules.update({name: Mock() for name in ("torch.utils.tensorboard", "datasets", "datasets.distributed")})
    from torchtitan.models import llama3

    arguments = llama3.TransformerModelArgs(dim=WIDTH, n_layers=LAYERS, n_heads=HEADS, vocab_size=VOCABULARY)
    with torch.device("meta"):  # its script initialises the weights, which only takes longer
        return llama3.Transformer(arguments), llama3.Llama3StateDictAdapter(arguments, None)


def write_config(folder):
    Path(folder, "config.json").write_text(json.dumps(CONFIG))


if __name__ == "__main__":
    source, dest = sys.argv[1:]
    model, adapter = model_and_adapter()
    dcp.load(state := model.to_empty(device="cpu").state_dict(), checkpoint_id=source)
    dcp.save(adapter.to_hf(state), storage_writer=dcp.HuggingFaceStorageWriter(dest))
