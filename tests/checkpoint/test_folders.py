"""Folders that transformers, accelerate and torch.distributed.checkpoint write here."""

import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.optim.lr_scheduler import ChainedScheduler, MultiStepLR

import precision_kit as pk
from tests.checkpoint.runs import assert_same, build, network, refused, state_of, train, trained
from tests.checkpoint.test_foreign import stepped

pytestmark = pytest.mark.filterwarnings("ignore")
INDEX = "model.safetensors.index.json"


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1))


@pytest.mark.parametrize(("shard_size", "name"), [("1GB", ""), ("1KB", ""), ("1KB", INDEX)])
def test_save_pretrained(tmp_path, shard_size, name, caplog):
    first, second = gpt2(), gpt2()
    first.save_pretrained(tmp_path, max_shard_size=shard_size)
    assert (tmp_path / INDEX).exists() == (shard_size == "1KB")
    assert pk.load_checkpoint(tmp_path / name, model=second) == pk.LoadResult(None, None, {}, [], [])
    assert_same(second.state_dict(), first.state_dict())
    assert not [record for record in caplog.records if record.name.startswith("precision_kit")]


def write_shards(folder, state, save=save_file, name="model-{}-of-9.safetensors", index=INDEX):
    files = {key: name.format(number) for number, key in enumerate(state)}
    for key, file in files.items():
        save({key: state[key]}, folder / file)
    (folder / index).write_text(json.dumps({"weight_map": files}), encoding="utf-8-sig")


def test_shards_of_torch_save_behind_links_as_in_the_hubs_cache(tmp_path):
    first, blobs = network(), tmp_path / "blobs [1]"
    blobs.mkdir()
    write_shards(
        blobs, first.state_dict(), torch.save, "pytorch_model-{}.bin", "pytorch_model.bin.index.json"
    )
    for file in list(blobs.iterdir()):
        (tmp_path / file.name).symlink_to(file)
    for folder in (tmp_path, blobs):
        pk.load_checkpoint(folder, model=(second := network()))
        assert_same(second.state_dict(), first.state_dict())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda folder: (folder / "model-1-of-9.safetensors").unlink(),
            "model-1-of-9.safetensors is missing",
        ),
        (lambda folder: (folder / INDEX).unlink(), "no index"),
        (lambda folder: (folder / INDEX).write_text("{"), "not valid JSON"),
        (lambda folder: (folder / INDEX).write_text("[" * 100_000), "not valid JSON"),
        (lambda folder: (folder / INDEX).write_text("{}"), "no 'weight_map'"),
        (lambda folder: (folder / INDEX).write_text('{"weight_map": {"a": "../a"}}'), "outside its folder"),
        (
            lambda folder: save_file({"a": torch.ones(1)}, folder / "model-0-of-9.safetensors"),
            "lack 0.weight",
        ),
        (
            lambda folder: (folder / "model-0-of-9.safetensors").write_text("version https://git-lfs"),
            "lfs pull",
        ),
    ],
)
def test_a_broken_folder(tmp_path, change, cause):
    write_shards(tmp_path, network().state_dict())
    change(tmp_path)
    refused(tmp_path, {"model": network()}, cause)


@pytest.mark.slow
def test_the_trainers_folder(tmp_path, caplog):
    from transformers import Trainer, TrainingArguments

    def make():
        model = gpt2()
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    first, second = make(), make()
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(16, (32, 4))]
    args = TrainingArguments(
        tmp_path, max_steps=2, save_steps=2, use_cpu=True, report_to=[], disable_tqdm=True
    )
    Trainer(
        first["model"], args, train_dataset=data, optimizers=(first["optimizer"], first["scheduler"])
    ).train()
    result = pk.load_checkpoint(tmp_path / "checkpoint-2", **second)
    assert_same(state_of(second), state_of(first))
    assert (result.step, result.epoch, result.extra["trainer_state"]["max_steps"]) == (2, 0.5, 2)
    assert "not loaded: rng_state.pth, training_args.bin." in caplog.text
    pk.load_checkpoint(tmp_path / "checkpoint-2", model=gpt2())
    assert "not loaded: optimizer.pt, rng_state.pth, scheduler.pt, training_args.bin." in caplog.text


@pytest.mark.parametrize("safe_serialization", [True, False])
def test_accelerates_folder(tmp_path, caplog, safe_serialization):
    from accelerate import Accelerator

    model, second = network(), network()
    optimizer, accelerator = stepped(model), Accelerator(cpu=True)
    accelerator.prepare(model, optimizer)
    accelerator.save_state(tmp_path, safe_serialization=safe_serialization)
    resumed = {"model": second, "optimizer": torch.optim.AdamW(second.parameters())}
    pk.load_checkpoint(tmp_path, **resumed)
    assert_same(state_of(resumed), state_of({"model": model, "optimizer": optimizer}))
    assert "not loaded: random_states_0.pkl." in caplog.text


@pytest.mark.parametrize("layout", ["plain", "app", "flat"])
def test_torch_distributed_checkpoint(tmp_path, layout):
    first, second = trained(), build(seed=1)
    state = state_of(first)
    stored = {
        "plain": state,
        "app": {
            "app": {"model": state["model"], "optim": state["optimizer"]},
            "scheduler": state["scheduler"],
        },
        "flat": {**state["model"], "optimizer": state["optimizer"], "scheduler": state["scheduler"]},
    }[layout]
    dcp.save({**stored, "step": 5, "sizes": [torch.ones(2), 3]}, checkpoint_id=tmp_path)
    refused(tmp_path, second, r"\.metadata.*trusted=True")
    result = pk.load_checkpoint(tmp_path, **second, trusted=True)
    assert_same((result.step, result.extra), (5, {"sizes": [torch.ones(2), 3]}))
    assert_same(state_of(train_on(second)), state_of(train_on(first)))


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_optimizers_and_schedules_from_torch_distributed_checkpoint(tmp_path, flat, order):
    def make(order, rates=(0.1, 0.1)):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        groups = [{"params": [*m.parameters()][::order], "lr": r} for m, r in zip(model, rates, strict=True)]
        optimizer = torch.optim.AdamW(groups)
        parts = [MultiStepLR(optimizer, [3, 3] if order == 1 else [7]), MultiStepLR(optimizer, [4])]
        return {"model": model, "optimizer": optimizer, "scheduler": ChainedScheduler(parts)}

    def steps(run, count):
        for _ in range(count):
            run["model"](torch.ones(2)).pow(2).sum().backward()
            run["optimizer"].step(), run["optimizer"].zero_grad(), run["scheduler"].step()
        return state_of(run)["model"], run["scheduler"].get_last_lr()

    first, second = make(1, (0.1, 0.1 if order == 1 else 0.2)), make(order)
    steps(first, 2)
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    model, optimizer = get_state_dict(first["model"], first["optimizer"], options=options)
    dcp.save(
        {**model, "optimizer": optimizer, "lr_scheduler": first["scheduler"], "train_state": {"step": 2}},
        checkpoint_id=tmp_path,
    )
    assert pk.load_checkpoint(tmp_path, **second, trusted=True).step == 2
    assert_same(steps(second, 4), steps(first, 4))
    merged = {"model": second["model"], "optimizer": torch.optim.AdamW(second["model"].parameters())}
    if order == -1:
        refused(tmp_path, merged, "groups the parameters", trusted=True)


@pytest.mark.parametrize("stale", [(0, 4), (2, 2), (3, 1)])
def test_shards_of_an_earlier_save_on_more_ranks_are_not_mixed_in(tmp_path, stale):
    for number, (offset, size) in enumerate([(0, 2), (2, 2), stale], 1):
        places, values = {"w": {"saved_offsets": [offset]}}, {"w": torch.full((size,), float(number))}
        name = f"shard-0000{number}-model-00001-of-00001.safetensors"
        save_file(values, tmp_path / name, {"DCP_SHARDING_INFO": json.dumps(places)})
    refused(tmp_path, {"model": torch.nn.ParameterDict({"w": torch.zeros(4)})}, "of different saves")


def train_on(run):
    pk.seed_everything(3)
    return train(run, range(5, 7))


def test_damage_that_torch_distributed_checkpoint_would_load(tmp_path):
    model = network()
    dcp.save({"model": model.state_dict()}, checkpoint_id=tmp_path / "a")
    (file,) = shutil.copytree(tmp_path / "a", tmp_path / "b").glob("*.distcp")
    data = bytearray(file.read_bytes())
    data[data.index(model[0].weight.detach().numpy().tobytes())] ^= 1
    file.write_bytes(data)
    refused(tmp_path / "b", {"model": network()}, r"model\.0\.weight .* checksum", trusted=True)
    file.unlink()
    refused(tmp_path / "b", {"model": network()}, "distcp is missing", trusted=True)


def test_torch_distributed_checkpoints_safetensors_need_no_trust(tmp_path):
    first, second = network(), network()
    dcp.save({"model": first.state_dict()}, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path)))
    pk.load_checkpoint(tmp_path, model=second)
    assert_same(second.state_dict(), first.state_dict())
