"""torchao's float8 training, emulated on the CPU. Its weights are saved as the ordinary ones that they wrap."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchao import float8

import unshard
from tests.support.compare import assert_same_tensors
from tests.support.ranks import run_ranks


def plain(seed):
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 16))
    net[0].weight.detach().mul_(1 + 9 * seed)  # so that one model's scale is wrong for another
    return net


def converted(net):
    config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    return float8.convert_to_float8_training(net, config=config)


def started(seed):
    model = fully_shard(converted(plain(seed)), mesh=init_device_mesh("cpu", (2,)))
    return model, torch.optim.AdamW(model.parameters())


def train(model, optimizer, steps):
    losses = []
    for step in steps:
        optimizer.zero_grad()
        (loss := model(torch.randn(16, 16, generator=torch.Generator().manual_seed(step))).square().mean()).backward()
        optimizer.step()
        float8.precompute_float8_dynamic_scale_for_fsdp(model)
        losses.append(loss.item())
    return losses


def resume(folder):
    gather = torch.distributed.all_gather_single

    def as_bytes(output_tensor, input_tensor, **options):  # gloo has no float8
        return gather(output_tensor.view(torch.uint8), input_tensor.view(torch.uint8), **options)

    torch.distributed.all_gather_single = as_bytes
    first, second = started(0), started(1)
    assert_same_tensors(unshard.state_dict(first[0], everywhere=True), plain(0).state_dict())
    train(*first, range(2))
    train(*second, range(1))
    unshard.save(folder / "saved", *first)
    want, mesh = train(*first, range(2, 4)), init_device_mesh("cpu", (2,))
    with torch.device("meta"):
        empty = fully_shard(converted(plain(0)), mesh=mesh)
    for job in (second, (empty, torch.optim.AdamW(empty.parameters()))):
        unshard.load(folder / "saved", *job)
        assert train(*job, range(2, 4)) == want


def test_a_sharded_job_resumes(tmp_path):
    run_ranks(2, resume, tmp_path)


def test_weights_go_both_ways_between_the_plain_model_and_the_converted(tmp_path):
    unshard.save(tmp_path / "plain", plain(1))
    with torch.device("meta"):
        empty = converted(plain(0))
    for model in (converted(plain(0)), empty):
        unshard.load(tmp_path / "plain", model)
        assert type(model[0].weight).__name__ == "WeightWithDynamicFloat8CastTensor"
        assert_same_tensors(unshard.state_dict(model), plain(1).state_dict())
