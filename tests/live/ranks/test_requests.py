import pytest
import torch
from torch import nn

import unshard
from tests.support.models import Net
from tests.support.ranks import run_ranks


def adapted_net():
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    return get_peft_model(Net(), LoraConfig(r=2, target_modules=["fc"], init_lora_weights=False))


def save_merged(folder):
    """Under DDP the ranks share the writing, so a merge is computed on one from the replicas of others."""
    model = nn.parallel.DistributedDataParallel(adapted_net())
    unshard.save(folder / "now", model, merge_lora=True)
    saving = unshard.save(folder / "background", model, merge_lora=True, background=True)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    saving.result()


@pytest.mark.slow
def test_any_rank_reads_from_any_other(tmp_path):
    run_ranks(3, save_merged, tmp_path)
    want = adapted_net().merge_and_unload().state_dict()
    for name in ("now", "background"):
        torch.testing.assert_close({key: t.torch() for key, t in unshard.open(tmp_path / name).model.items()}, want)
