"""One small Llama run, and the plain `AmpOptimizer` loop that each framework must match."""

import functools
import os

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState
from transformers import LlamaConfig, LlamaForCausalLM

import precision_kit as pk

STEPS, MICRO_BATCHES, BATCH, SAVED_AT, OVERFLOW_AT = 6, 2, 2, 3, 1
LR, MAX_NORM, MAX_VALUE = 1e-2, 0.5, 1e-3
POISON = 63  # A batch that starts with this token overflows.
CASES = {  # The weights' dtype, autocast's, and whether the layers are int8.
    "fp16": (torch.float16, torch.float16, False),
    "fp16-int8": (torch.float16, torch.float16, True),
    "bf16": (torch.bfloat16, torch.bfloat16, False),
    "bf16-int8": (torch.bfloat16, torch.bfloat16, True),
    "fp32": (torch.float32, torch.float16, False),
    "fp32-int8": (torch.float32, torch.float16, True),
}


def _overflow_on_poison(embedding, args, output):
    if output.requires_grad and (args[0][:, 0] == POISON).any():
        output.register_hook(lambda grad: grad.abs().add(1) * torch.inf)


def llama(case="fp16"):
    dtype, _, int8 = CASES[case]
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    with pk.temporary_seed(0):
        model = LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes)).to(dtype)
    if int8:
        pk.convert_to_int8(model, include=["*.q_proj", "*.down_proj"])  # Two of seven, to save time.
        assert any(isinstance(module, pk.Int8Linear) for module in model.modules())
    model.model.embed_tokens.register_forward_hook(_overflow_on_poison)
    return model


def amp(case="fp16"):
    """The scale grows within the run, so that a resumed run needs the scaler's whole state."""
    dtype = CASES[case][1]
    scale = {"loss_scale": pk.LossScaler(1024, growth_interval=2)} if dtype == torch.float16 else {}
    return {"dtype": dtype, **scale}


def samples(world_size=1):
    """In the order in which ranks take them, a batch each in turn. Only the last rank overflows."""
    per_step = MICRO_BATCHES * BATCH * world_size
    ids = torch.randint(POISON, (STEPS * per_step, 8), generator=torch.Generator().manual_seed(1))
    ids[OVERFLOW_AT * per_step + BATCH * (world_size - 1), 0] = POISON
    return [{"input_ids": row, "labels": row} for row in ids]


def own_batches():
    loader = torch.utils.data.DataLoader(samples(pk.get_world_size()), BATCH)
    return list(loader)[pk.get_rank() :: pk.get_world_size()]


def adamw(model):
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=0.0)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (STEPS - step) / STEPS)


def _whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def outcome(model, optimizer):
    state = optimizer.state_dict()["amp"]
    masters = {name: _whole(optimizer.master(weight)) for name, weight in model.named_parameters()}
    scaler = state["scaler"] or {"scale": 1.0, "_growth_tracker": 0}
    return {
        "weights": {name: _whole(weight) for name, weight in model.named_parameters()},
        "masters": masters,
        "scale": [scaler["scale"], scaler["_growth_tracker"]],
        "lr": optimizer.param_groups[0]["lr"],
    }


def plain_loop(case="fp16", clip="in step", scheduler_waits=True):
    """Returns the outcome and each step's norm. `clip` is "in step", "at once" or "value"."""
    return _plain_loop(case, clip, scheduler_waits)


@functools.cache
def _plain_loop(case, clip, scheduler_waits):
    model = llama(case)
    inner, scheduler = adamw(model)
    forward = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = pk.AmpOptimizer(inner, model, **amp(case))
    batches, norms, skipped = iter(own_batches()), [], []
    for _ in range(STEPS):
        for micro_batch in range(MICRO_BATCHES):
            forward.require_backward_grad_sync = micro_batch == MICRO_BATCHES - 1
            with optimizer.autocast():
                loss = forward(**next(batches)).loss
            optimizer.backward(loss / MICRO_BATCHES)
        if clip == "in step":
            norms.append(optimizer.clip_grad_norm_(MAX_NORM).item())
        else:
            optimizer.unscale_()
            masters = inner.param_groups[0]["params"]
            norms.append(pk.clip_grad_norm_(masters, MAX_NORM if clip == "at once" else None).item())
            if clip == "value" and norms[-1] < torch.inf:
                torch.nn.utils.clip_grad_value_(masters, MAX_VALUE)
        optimizer.step()
        optimizer.zero_grad()
        skipped.append(optimizer.step_was_skipped)
        if not (skipped[-1] and scheduler_waits):
            scheduler.step()
    assert skipped == [step == OVERFLOW_AT for step in range(STEPS)]
    assert not any(norm <= MAX_NORM for norm in norms), "the limit must bind"
    return outcome(model, optimizer), norms


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=False)


def assert_same_norms(actual, expected):
    def finite(norms):
        return torch.tensor(norms).nan_to_num(-1.0, -1.0)

    torch.testing.assert_close(finite(actual), finite(expected), rtol=1e-6, atol=0)


def forget_accelerate():
    """accelerate keeps its settings for the life of the process."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def announce_ranks():
    """Set what a launcher would. The process group exists already, so the address is never used."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
