"""Real DeepSpeed jobs on the CPU. All of these run inside `run_ranks`."""

import importlib
import os
import sys
from argparse import Namespace
from dataclasses import dataclass, field
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from tests.support.models import VOCABULARY, WIDTH, Block, Net, batch, loss_of

MOMENTS = ("exp_avg", "exp_avg_sq")
STEPS = 2
BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "loss_scale": 8}}


def import_deepspeed():
    """For the CPU and gloo, with nothing to compile."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.init_distributed("gloo")
    return deepspeed


def grouped(model):
    """Two groups, as for weight decay."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    matrices = [parameter for parameter in parameters if parameter.dim() > 1]
    others = [parameter for parameter in parameters if parameter.dim() <= 1]
    return [
        {"params": matrices, "weight_decay": 0.1, "name": "matrices"},
        {"params": others, "weight_decay": 0.0, "name": "others"},
    ]


def adam(groups):
    return torch.optim.AdamW(groups, lr=0.01)


def config_of(stage, zero=None, **settings):
    """The default buckets would take gigabytes."""
    zero = {"stage": stage, "reduce_bucket_size": 500, "allgather_bucket_size": 500, **(zero or {})}
    return {
        "train_micro_batch_size_per_gpu": 8,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "gradient_clipping": 0.0,
        **settings,
    }


def start_engine(model, optimizer, stage, zero=None, **settings):
    """`zero` goes into the config's `zero_optimization`, and `settings` into its top level."""
    config = config_of(stage, zero, **settings)
    return import_deepspeed().initialize(model=model, optimizer=optimizer, config=config)[0]


def train_engine(engine, steps):
    """Every rank sees the same batches, as in `models.train`."""
    for step in steps:
        tokens, targets = batch(step)
        engine.backward(loss_of(engine(tokens).float(), targets))
        engine.step()


@dataclass
class Truth:
    """What the running job holds, by DeepSpeed's own accessors."""

    model: dict = field(default_factory=dict)
    moments: dict = field(default_factory=dict)

    def of_all_ranks(self):
        truths = [None] * dist.get_world_size()
        dist.all_gather_object(truths, self)
        for truth in reversed(truths):
            self.model |= truth.model
            self.moments |= truth.moments
        return self


def truth_of(engine, naming=lambda name: [name]):
    """`naming` gives the plain names of one of the module's."""
    deepspeed, truth, seen = import_deepspeed(), Truth(), set()
    if hasattr(engine.optimizer, "_hp_optimizer_states_linked"):  # it links them when only one group has state
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    for own_name, tensor in engine.module.state_dict(keep_vars=True).items():
        names = naming(own_name)
        value = deepspeed.utils.safe_get_full_fp32_param(tensor) if tensor.requires_grad else None
        if value is None:
            with deepspeed.zero.GatheredParameters([tensor]):
                value = tensor.detach().clone()
        elif tensor not in seen:
            seen.add(tensor)
            for kind in MOMENTS:
                moment = deepspeed.utils.safe_get_full_optimizer_state(tensor, kind)
                truth.moments[f"{names[0]}.{kind}"] = moment.detach().clone()
        truth.model |= dict.fromkeys(names, value.detach().clone())
    return truth


# The stage, its settings, and further settings.
DENSE = {
    "zero0": (0, {}, {}),
    "zero0-fp16": (0, {}, FP16),
    "zero1": (1, {}, {}),
    "zero1-bf16-optimizer": (1, {}, BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}),
    "zero2-fp16": (2, {}, FP16),
    "zero2-bf16": (2, {}, BF16),
    "zero2-round-robin": (2, {"round_robin_gradients": True}, {}),
    "zero2-offload": (2, {"offload_optimizer": {"device": "cpu"}}, BF16),
    "zero2-aligned": (2, {"parameter_alignment": True}, BF16),
    "zero2-elastic": (2, {"elastic_checkpoint": True}, {}),
    "zero3": (3, {"stage3_param_persistence_threshold": 0}, {}),
    "zero3-fp16": (3, {}, FP16),
    "zero3-sub-groups": (3, {"stage3_param_persistence_threshold": 12, "sub_group_size": 40}, BF16),
    "zero3-offload": (3, {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}, BF16),
}


def dense_jobs(root, cases=DENSE):
    truths = {}
    for case, (stage, zero, settings) in cases.items():
        model = Net(batch_norm=not settings)  # on the CPU it refuses 16-bit weights beside fp32 statistics
        engine = start_engine(model, adam(grouped(model)), stage, zero, **settings)
        for step in range(STEPS):
            train_engine(engine, [step])
            client_state = {"epoch": 7, "args": Namespace(lr=0.01), "ema": {"fc.weight": torch.arange(3.0)}}
            engine.save_checkpoint(root / case, client_state=client_state)
        truths[case] = truth_of(engine)
        if stage == 0:
            state = engine.basic_optimizer.state_dict()["state"]
            truths[case].moments = {f"{key}.{kind}": state[key][kind] for key in state for kind in MOMENTS}
        if case in ("zero1", "zero2-bf16", "zero3"):
            engine.save_checkpoint(root / f"{case}-without-frozen", exclude_frozen_parameters=True)
        if case in ("zero2-bf16", "zero3", "zero2-round-robin"):
            make_universal(root / case, root / f"{case}-universal")
    return truths


def make_universal(source, target):
    from deepspeed.checkpoint import ds_to_universal

    if dist.get_rank() == 0:
        tag = f"global_step{STEPS}"
        arguments = ["--input_folder", source / tag, "--output_folder", target / f"{tag}_universal"]
        arguments += ["--inject_missing_state", "--num_extract_workers", 1, "--num_merge_workers", 1]
        with mock.patch.object(sys, "argv", ["ds_to_universal", *map(str, arguments)]):
            ds_to_universal.main(ds_to_universal.parse_arguments())
    dist.barrier()


def odd_jobs(root):
    """Jobs whose files lack something."""
    model = Net()
    optimizer = adam([parameter for name, parameter in model.named_parameters() if name != "gate.weight"])
    start_engine(model, optimizer, 3).save_checkpoint(root / "zero3-untrained")

    model = Net(batch_norm=False)
    model.layers["3"] = model.layers["2"]
    engine = start_engine(model, adam(grouped(model)), 2, **BF16)
    engine.save_checkpoint(root / "zero2-no-step")
    train_engine(engine, range(STEPS))
    engine.save_checkpoint(root / "zero2-shared-module")
    return {"zero2-shared-module": truth_of(engine)}


def lightning_job(root):
    import lightning
    from lightning.pytorch.strategies import DeepSpeedStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

    # Lightning's own saving code, around an engine that is started here: its set-up insists on a GPU.
    module = Module()
    strategy = DeepSpeedStrategy(config=config_of(3), cluster_environment=None)
    strategy.model = start_engine(module, adam(grouped(module)), 3)
    module.forward = module.net.forward
    train_engine(strategy.model, range(STEPS))
    strategy.broadcast = lambda value: value
    with mock.patch.object(DeepSpeedStrategy, "is_global_zero", False):
        strategy.save_checkpoint({"epoch": 3, "pytorch-lightning_version": lightning.__version__}, root / "last.ckpt")
    return {"last.ckpt": truth_of(strategy.model)}


def trainer_job(root):
    import transformers

    import_deepspeed()
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 11, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=True, **sizes)
    model = transformers.LlamaForCausalLM(config)
    settings = config_of(2, train_micro_batch_size_per_gpu="auto", gradient_clipping="auto", **BF16)
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    arguments = transformers.TrainingArguments(
        root / "trainer",
        max_steps=STEPS,
        save_steps=STEPS,
        bf16=True,
        use_cpu=True,
        optim="adamw_torch",
        deepspeed=settings,
        report_to=[],
        disable_tqdm=True,
    )
    rows = [{"input_ids": batch(row)[0], "labels": batch(row)[0]} for row in range(64)]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    return {"trainer": truth_of(trainer.model_wrapped)}


def three_rank_jobs(root):
    return dense_jobs(root) | odd_jobs(root) | lightning_job(root)


class Mixture(nn.Module):
    EXPERTS = 4

    def __init__(self, ep_size):
        from deepspeed.moe.layer import MoE

        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.moe = nn.ModuleList(MoE(WIDTH, Block(), self.EXPERTS, ep_size, use_rts=False) for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.moe:
            x = x + layer(x)[0]
        return self.head(x)


def moe_job(root, case, stage, **settings):
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split_groups

    forget_groups()
    model, rank = Mixture(ep_size=2), dist.get_rank()
    ep_rank = rank // 2 if settings.get("use_data_before_expert_parallelism") else rank % 2
    torch.manual_seed(1 + ep_rank)
    for name, parameter in model.named_parameters():
        if "experts" in name:  # they start as copies of one
            nn.init.normal_(parameter, std=0.2)
    engine = start_engine(model, adam(split_groups(grouped(model))), stage, **settings)
    train_engine(engine, range(STEPS))
    engine.save_checkpoint(root / case)

    def naming(name):
        before, found, after = name.partition("deepspeed_experts.")
        return [f"{before}{found}{2 * ep_rank + int(after[0])}{after[1:]}" if found else name]

    return {case: truth_of(engine, naming).of_all_ranks()}


def forget_groups():
    """DeepSpeed keeps one job's process groups in globals."""
    from deepspeed.utils import groups

    groups.mpu = None
    for name, value in vars(groups).items():
        if name.startswith("_EXPERT") and isinstance(value, dict):
            value.clear()


class Table(nn.Embedding):
    """Embeds tokens, and scores anything else."""

    def forward(self, x):
        return x @ self.weight.T if x.is_floating_point() else super().forward(x)


def pipeline_job(root, case, stage, forward_fn=None, **settings):
    from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec

    forget_groups()
    layers = [
        TiedLayerSpec("table", Table, VOCABULARY, WIDTH),
        LayerSpec(Block),
        torch.tanh,
        LayerSpec(Block),
        LayerSpec(nn.LayerNorm if settings else nn.BatchNorm1d, WIDTH),
        TiedLayerSpec("table", Table, VOCABULARY, WIDTH, forward_fn=forward_fn),
    ]
    model = PipelineModule(layers, 2, loss_fn=loss_of, partition_method="uniform", seed_layers=True)
    if model.stage_id == 1:
        model.get_submodule("3").fc.bias.requires_grad_(False)
    engine = start_engine(model, adam(grouped(model)), stage, **settings)
    for step in range(STEPS):
        engine.train_batch(iter([batch(step)]))
    engine.save_checkpoint(root / case)
    tied = ["0.weight"] if forward_fn else ["0.weight", "5.weight"]
    return {case: truth_of(engine, lambda name: tied if name.startswith("tied") else [name]).of_all_ranks()}


class Halves:
    """Two tensor-parallel ranks by two data-parallel ones, as DeepSpeed's `mpu`."""

    def __init__(self):
        mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
        for axis in mesh.mesh_dim_names:
            setattr(self, f"get_{axis}_parallel_group", lambda axis=axis: mesh.get_group(axis))
            setattr(self, f"get_{axis}_parallel_rank", lambda axis=axis: mesh.get_local_rank(axis))
            setattr(self, f"get_{axis}_parallel_world_size", lambda: 2)


def split_layers(hidden):
    return nn.Sequential(nn.Linear(WIDTH, hidden), nn.Tanh(), nn.Linear(hidden, WIDTH, bias=False))


def tensor_parallel_job(root, case, stage):
    forget_groups()
    mpu = Halves()
    torch.manual_seed(mpu.get_model_parallel_rank())
    model = split_layers(hidden=7)
    config = config_of(stage)
    engine = import_deepspeed().initialize(model=model, optimizer=adam(grouped(model)), config=config, mpu=mpu)[0]
    for _ in range(STEPS):
        engine.backward(engine(torch.ones(8, WIDTH)).square().sum())
        engine.step()
    engine.save_checkpoint(root / case)
    halves = [None, None]
    dist.all_gather_object(halves, truth_of(engine), group=mpu.get_model_parallel_group())

    def joined(first, second):
        return {name: torch.cat([first[name], second[name]], int(name.startswith("2."))) for name in first}

    return {case: Truth(joined(*(half.model for half in halves)), joined(*(half.moments for half in halves)))}


def sequence_parallel_jobs(root):
    """Two Ulysses ranks by two data-parallel ones, which name their files as releases before 0.19.9 did."""
    from deepspeed.runtime.sequence_parallel import parallel_state_sp as mpu

    forget_groups()
    mpu.initialize_sequence_parallel(2)
    truths = {}
    for stage in (2, 3):
        model, config = Net(), config_of(stage)
        engine = import_deepspeed().initialize(model=model, optimizer=adam(grouped(model)), config=config, mpu=mpu)[0]
        engine.checkpoint_mp_rank = mpu.get_model_parallel_rank()
        train_engine(engine, range(STEPS))
        engine.save_checkpoint(root / f"ulysses-zero{stage}")
        truths[f"ulysses-zero{stage}"] = truth_of(engine)
    return truths


def four_rank_jobs(root):
    import_deepspeed()
    hierarchical = {"zero3-hpz": (3, {"zero_hpz_partition_size": 2}, {})}
    return {
        **moe_job(root, "moe", 0),
        **moe_job(root, "moe-zero2", 2, **BF16),
        **moe_job(root, "moe-zero1-adjacent", 1, use_data_before_expert_parallelism=True),
        **dense_jobs(root, hierarchical),
        **pipeline_job(root, "pipeline", 0),
        **pipeline_job(root, "pipeline-bf16", 0, **BF16),
        **pipeline_job(root, "pipeline-zero1", 1, **BF16),
        **pipeline_job(root, "pipeline-forward-fn", 1, forward_fn=lambda table, x: table(x)),
        **tensor_parallel_job(root, "tp-zero1", 1),
        **sequence_parallel_jobs(root),
    }
