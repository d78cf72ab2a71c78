"""The files of ZeRO-3, laid out after DeepSpeed's source, for tests that run without it."""

import torch


def padded_chunks(flat, ranks, multiple):
    return torch.nn.functional.pad(flat, (0, -len(flat) % multiple)).chunk(ranks)


def write_zero3(folder, weights, ranks, **states):
    shares = [padded_chunks(weight.flatten(), ranks, ranks) for weight in weights.values()]
    module = {name: torch.empty(0) for name in weights}
    shapes = [{name: weight.shape for name, weight in weights.items()}]
    for rank in range(ranks):
        optimizer = {
            "zero_stage": 3,
            "partition_count": ranks,
            "optimizer_state_dict": {"state": {}, "param_groups": [{"params": [0]}]},
            "fp32_flat_groups": [torch.cat([share[rank] for share in shares])],
        }
        prefix = f"zero_pp_rank_{rank}_mp_rank_00"
        torch.save({"optimizer_state_dict": optimizer}, folder / f"{prefix}_optim_states.pt")
        saved = {"module": module, "param_shapes": shapes, "dp_world_size": ranks, **states}
        torch.save(saved, folder / f"{prefix}_model_states.pt")
