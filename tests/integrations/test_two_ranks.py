"""Each framework with DDP and with FSDP2 on two gloo ranks. One pair of processes serves all three."""

import gc

import pytest
import torch

pytest.importorskip("lightning")

from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

import precision_kit as pk
from precision_kit.integrations.accelerate import AmpAccelerator
from precision_kit.integrations.lightning import AmpPrecision
from tests.helpers import relative_error
from tests.integrations import runs, test_accelerate, test_lightning, test_trainer
from tests.ranks import run_ranks


class ShardedLlama(test_lightning.Llama):
    def configure_model(self):
        fully_shard(self.model, mesh=self.device_mesh["data_parallel"])


def allow_fsdp_on_a_cpu():
    """accelerate takes up its FSDP plugin only on an accelerator. The rest of its code runs anywhere."""
    original = AcceleratorState.__init__

    def init(self, *args, fsdp_plugin=None, **kwargs):
        original(self, *args, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            self.fsdp_plugin = fsdp_plugin

    AcceleratorState.__init__ = init


def with_accelerate(folder, case, resume):
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
    return test_accelerate.train(folder, case, resume=resume, fsdp_plugin=plugin)[0]


def check_bf16_weights_under_fsdp2():
    """With its own `mixed_precision`, accelerate widens the weights before it shards them."""
    plugin, model = FullyShardedDataParallelPlugin(fsdp_version=2), runs.llama("bf16")
    accelerator = AmpAccelerator(cpu=True, mixed_precision="bf16", fsdp_plugin=plugin)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1.0))
    start = model.lm_head.weight.full_tensor().clone()
    accelerator.backward(model(**runs.own_batches()[0]).loss)
    gradient = model.lm_head.weight.grad.full_tensor().clone()
    optimizer.step()
    assert gradient.dtype == torch.float32 and gradient.any()
    runs.assert_identical(model.lm_head.weight.full_tensor(), start - gradient)


def with_trainer(folder, case, resume):
    settings = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "FULL_STATE_DICT"}}
    checkpoint = str(folder / f"checkpoint-{runs.SAVED_AT}") if resume else None
    trainer = test_trainer.build(folder, case, settings=settings)
    return test_trainer.train(trainer, resume_from_checkpoint=checkpoint)[0]


def with_lightning(folder, case, resume):
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    return test_lightning.train(folder, case, resume, kind=ShardedLlama, strategy=strategy)


def check_fsdp2(train, folder):
    """Shards are summed in another order than DDP's, so the weights are compared by how far they moved."""
    expected, _ = runs.plain_loop("fp32", scheduler_waits=train is not with_lightning)
    actual = train(folder, "fp32", resume=False)
    assert (actual["scale"], actual["lr"]) == (expected["scale"], expected["lr"])
    for name, start in runs.llama("fp32").named_parameters():
        error = relative_error(actual["weights"][name] - start, expected["weights"][name] - start)
        assert error < torch.finfo(torch.float16).eps, (train.__name__, name, error)
    runs.assert_identical(train(folder, "fp32", resume=True), actual)
    with pytest.raises(ValueError, match="Load the model in fp32"):
        train(folder, "fp16", resume=False)


def check_experts_are_refused(folder):
    for train in (
        lambda model: AmpAccelerator(cpu=True).prepare(model),
        lambda model: test_trainer.build(folder, model=model.model).train(),
        lambda model: test_lightning.make_trainer(AmpPrecision(), devices=2, strategy="ddp").fit(model),
    ):
        runs.forget_accelerate()
        module = test_lightning.Llama()
        pk.mark_experts(expert := module.model.lm_head)
        torch.nn.init.constant_(expert.weight, pk.get_rank())
        with pytest.raises(ValueError, match=r"lm_head\.weight.*ExpertDataParallel"):
            train(module)
        assert (expert.weight == pk.get_rank()).all()


def run_all(device, folder):
    runs.announce_ranks()
    gc.freeze()  # As in conftest.py.
    outcomes = {}
    for module in (test_accelerate, test_trainer, test_lightning):
        runs.forget_accelerate()
        outcomes[module.__name__] = module.check_run(folder / module.__name__, "fp16")
    check_experts_are_refused(folder / "experts")
    allow_fsdp_on_a_cpu()
    for train in (with_lightning, with_accelerate, with_trainer):
        runs.forget_accelerate()
        check_fsdp2(train, folder / train.__name__)
    runs.forget_accelerate()
    check_bf16_weights_under_fsdp2()
    return outcomes


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() > 1, reason="the ranks would use NCCL, and these runs the CPU")
def test_runs_and_their_resumptions_end_where_the_plain_loop_does(tmp_path):
    runs.assert_identical(*run_ranks(2, run_all, tmp_path))
