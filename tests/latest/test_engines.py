"""vLLM's trainer-side transfer engine and SGLang's interface, with a transformers model in place of their workers."""

from types import SimpleNamespace
from unittest.mock import Mock, create_autospec, patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import unshard
from tests.latest.absent import stand_in_for
from tests.support.docs import run_example
from tests.support.pretrained import outputs
from tests.support.ranks import run_ranks
from tests.support.tiny import adapted, tiny

KIND = "DeepseekV3ForCausalLM"  # it has experts, and a persistent buffer


def trained():
    """Returns the sharded model, and its outputs."""
    model = adapted(tiny(KIND, seed=1), target_modules=["o_proj"])
    return outputs(model), fully_shard(model)


def assert_serves(tensors, want):
    untrained = tiny(KIND)
    model, report = type(untrained).from_pretrained(
        None, config=untrained.config, state_dict=tensors, output_loading_info=True
    )
    assert not any(report.values())
    torch.testing.assert_close(outputs(model), want)


def through_vllm(everywhere):
    want, model = trained()
    stand_in_for("zmq pybase64")
    from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory
    from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerWeightTransferEngine

    from unshard.integrations.vllm import WeightSource

    client, sent, rank = Mock(), [], dist.get_rank()
    source = WeightSource(model, everywhere=everywhere)
    engine = NCCLTrainerWeightTransferEngine(client=client, source=source, is_sender=not rank, rank=rank, packed=False)
    engine.model_update_group = SimpleNamespace(rank=0, broadcast=lambda tensor, **_: sent.append(tensor.clone()))
    for _ in range(2):
        sent.clear()
        with patch("torch.accelerator.current_stream"):
            engine.send_weights()
        if not rank:
            assert_serves(dict(zip(client.update_weights.call_args_list[0].args[0]["names"], sent, strict=True)), want)
    assert [name for name, _ in source.iter_full()] == source.owned_names(rank)

    def without_rendezvous(init_info, client, source):
        engine.source = source
        return engine

    sent.clear()
    names = {"model": model, "client": client, "init_info": SimpleNamespace(backend="nccl")}
    with patch.object(type(engine), "trainer_init", without_rendezvous), patch("torch.accelerator.current_stream"):
        run_example("vLLM", **names, WeightTransferTrainerFactory=WeightTransferTrainerFactory)
    assert rank or {tensor.dtype for tensor in sent if tensor.ndim == 2 and len(tensor) > 4} == {torch.bfloat16}


@pytest.mark.parametrize("everywhere", [True, False])
def test_vllms_engine_sends_the_merged_model(everywhere):
    run_ranks(2, through_vllm, everywhere)


def through_sglang():
    want, model = trained()
    stand_in_for(
        "blake3 compressed_tensors fastapi gguf meteorjson openai partial_json_parser pybase64 sentencepiece "
        "setproctitle sglang.srt.multimodal starlette torchvision tvm_ffi uvicorn uvloop zmq"
    )
    import uvloop

    uvloop.EventLoopPolicy = lambda: None
    from sglang.srt.entrypoints.engine import Engine

    from unshard.integrations.sglang import update_weights

    engine = create_autospec(Engine, instance=True)
    for method in (engine.begin_weight_update, engine.update_weights_from_tensor, engine.end_weight_update):
        method.return_value = True, "Success"
    update_weights(None if dist.get_rank() else engine, model, batch_bytes=10_000)
    if not dist.get_rank():
        begin, *updates, end = engine.method_calls
        assert (begin[0], end[0]) == ("begin_weight_update", "end_weight_update")
        assert [update.kwargs["flush_cache"] for update in updates] == [False] * (len(updates) - 1) + [True]
        assert all(sum(tensor.nbytes for _, tensor in update.args[0]) <= 10_000 for update in updates)
        assert_serves({name: tensor for update in updates for name, tensor in update.args[0]}, want)
    engine.reset_mock()
    run_example("SGLang", engine=engine, model=model, rank=dist.get_rank())
    assert engine.update_weights_from_tensor.call_count == (not dist.get_rank())
    engine.update_weights_from_tensor.return_value = False, "out of memory"
    with pytest.raises(unshard.UsageError, match="out of memory"):
        update_weights(None if dist.get_rank() else engine, model)


def test_sglang_gets_it_in_batches_and_its_refusal_reaches_all_ranks():
    run_ranks(2, through_sglang)
