import copy
import json
import logging
import math
import pickle
import random
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import precision_kit as pk
from precision_kit import meters
from tests.helpers import count_host_reads, run_python


def test_statistics_equal_numpy_and_torch_in_fp64(device):
    rng = random.Random(0)
    for _ in range(30):
        meter, values, weights = pk.SmoothedValue(window := rng.randint(1, 8)), [], []
        for _ in range(rng.randint(1, 20)):
            dtype = rng.choice([torch.float16, torch.bfloat16, torch.float32, torch.int64])
            value, n = torch.tensor([rng.uniform(-9, 9)], device=device).to(dtype), rng.randint(1, 5)
            values.append(value.item())
            weights.append(n)
            meter.update(rng.choice([value, value.item()]), rng.choice([n, np.int64(n), torch.tensor(n)]))
            if rng.random() < 0.2:
                assert meter.value == values[-1]
        recent = torch.tensor(values[-window:], dtype=torch.float64)
        assert (meter.median, meter.max, meter.value) == (recent.median(), recent.max(), recent[-1])
        assert meter.avg == pytest.approx(recent.mean().item(), abs=1e-12)
        assert meter.global_avg == pytest.approx(np.average(values, weights=weights), abs=1e-12)
        assert meter.count == sum(weights) and list(meter.deque) == values[-window:]


def test_half_precision_values_sum_wide_in_bounded_memory(device):
    meter, value = pk.SmoothedValue(), torch.tensor(60000.0, dtype=torch.float16, device=device)
    with count_host_reads() as reads:
        for _ in range(5000):
            meter.update(value, 3)
    assert reads.count == 1
    assert (meter.total, meter.global_avg) == (9e8, 60000)


def test_updates_do_not_read_the_device_and_a_line_reads_once_per_meter(device):
    logger, value = pk.MetricLogger(), torch.ones((), device=device, requires_grad=True)
    with count_host_reads() as reads:
        for step in range(100):
            logger.update(loss=value * step, lr=0.1)
        assert reads.count == 0
        assert str(logger) == "loss: 89.0000 (49.5000)\tlr: 0.1000 (0.1000)"
        assert reads.count == 1


def test_a_tensor_may_be_overwritten_after_an_update():
    meter, value = pk.SmoothedValue(), torch.ones(())
    meter.update(value)
    meter.update(value.add_(2))
    assert meter.global_avg == 2


def test_values_that_are_not_finite_are_counted_apart():
    meter = pk.SmoothedValue(window_size=3)
    for value in (1.0, torch.tensor(math.inf), 3.0, math.nan):
        meter.update(value, 2)
    assert (meter.global_avg, meter.count, meter.nonfinite, meter.avg, meter.max) == (2, 4, 2, 3, 3)
    assert math.isnan(meter.value) and str(meter) == "3.0000 (2.0000) [2 non-finite]"
    for _ in range(2):
        meter.update(math.inf)
    assert math.isnan(meter.median), "a run that has diverged must not go on showing its last good loss"


def test_empty_meter():
    assert str(pk.SmoothedValue(fmt="{median} {avg} {global_avg} {max} {value} {count}")) == "nan " * 5 + "0"


def test_logger_names_its_meters_and_can_be_copied():
    logger = pk.MetricLogger(delimiter="  ")
    logger.add_meter("lr", pk.SmoothedValue(1, "{value:.1e}"))
    logger.update(lr=0.01, loss=torch.tensor(2.0))
    logger.meters["acc"].update(0.5, n=4)
    for each in (copy.deepcopy(logger), pickle.loads(pickle.dumps(logger)), logger):
        each.synchronize_between_processes()
        assert str(each) == "lr: 1.0e-02  loss: 2.0000 (2.0000)  acc: 0.5000 (0.5000)"
        assert each.acc.count == 4
    with pytest.raises(AttributeError, match=r"'los'.*'loss'"):
        _ = logger.los


def test_log_every_gives_progress_an_eta_and_times(monkeypatch):
    clock, lines = [0.0], []
    monkeypatch.setattr(meters.time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 5 * 2**20)

    def batches():
        for batch in range(10):
            clock[0] += 2
            yield batch

    logger = pk.MetricLogger("|", log=lines.append)
    for batch in logger.log_every(batches(), 5, "Epoch 1", total=10):
        clock[0] += 8
        logger.update(loss=batch)
    assert lines == [
        "Epoch 1|[ 0/10]|eta: 0:01:30|loss: 0.0000 (0.0000)|time: 10.0000|data: 2.0000|max mem: 5",
        "Epoch 1|[ 5/10]|eta: 0:00:40|loss: 2.0000 (2.5000)|time: 10.0000|data: 2.0000|max mem: 5",
        "Epoch 1 Total time: 0:01:40",
    ]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter([7])


@pytest.mark.parametrize(
    ("iterable", "items", "first_line"),
    [
        ([7], [7], r"\[0/1\]\teta"),
        (torch.utils.data.DataLoader(Stream(), batch_size=None), [7], r"\[0\]\ttime"),
        ([], [], "Total time"),
    ],
)
def test_log_every_with_and_without_a_length(iterable, items, first_line):
    lines = []
    assert list(pk.MetricLogger(log=lines.append).log_every(iterable, 1)) == items
    assert re.match(first_line, lines[0])


@pytest.mark.parametrize(
    ("logger", "level", "printed", "logged"),
    [
        (None, logging.WARNING, True, False),
        (None, logging.INFO, False, True),
        ("precision_kit", logging.ERROR, False, False),
    ],
    ids=["logging would hide it", "logging shows it", "silenced on purpose"],
)
def test_where_lines_go_by_default(logger, level, printed, logged, caplog, capsys):
    with caplog.at_level(level, logger):
        list(pk.MetricLogger().log_every([1], 1, "100%"))
    assert ("100% Total time" in capsys.readouterr().out) == printed
    assert ("100% Total time" in caplog.text) == logged


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda logger: logger.update(a=1, b=torch.ones(2)), ValueError, r"b must be .* shape \(2,\)"),
        (lambda logger: logger.update(a="1"), TypeError, "a must be .* got '1'"),
        (lambda logger: logger.add_meter("a", 1.0), TypeError, "got 1.0"),
        (lambda logger: logger.log_every([], 0), ValueError, "print_freq must be 1 or more, got 0"),
        (lambda _: pk.SmoothedValue(2.5), TypeError, "window_size .* got 2.5"),
        (lambda _: pk.SmoothedValue().update(1.0, -1), ValueError, "n is -1"),
        (lambda _: pk.MetricLogger(log=logging.getLogger()), TypeError, "such as logger.info"),
        (lambda _: pk.count_parameters([]), TypeError, "got list"),
    ],
)
def test_bad_arguments(call, error, message):
    logger = pk.MetricLogger()
    with pytest.raises(error, match=message):
        call(logger)
    assert not logger.meters


TWO_RANKS = """
import datetime, json, sys
import torch, torch.distributed as dist, precision_kit as pk

rank = int(sys.argv[1])
dist.init_process_group("gloo", sys.argv[2], datetime.timedelta(seconds=120), world_size=2, rank=rank)
logger = pk.MetricLogger()
for _ in logger.log_every([0], 1, "progress"):
    if rank:
        logger.update(rare=5, loss=float("nan"))
    logger.meters["loss"].update(torch.tensor([1.0, 5.0][rank]), n=[3, 1][rank])
logger.synchronize_between_processes()
logger.synchronize_between_processes()
seen = [logger.loss.global_avg, logger.loss.count, logger.loss.nonfinite, logger.rare.global_avg]
logger.update(loss=8)
logger.loss.synchronize_between_processes()
print(json.dumps([*seen, logger.loss.global_avg, logger.loss.median]))
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_two_ranks_with_different_meters_synchronize_repeatedly(tmp_path):
    def rank(number):
        return run_python("-c", TWO_RANKS, number, (tmp_path / "store").as_uri(), timeout=180).stdout

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(rank, range(2))
    assert json.loads(first.splitlines()[-1]) == [2, 4, 1, 5, 4, 1]
    assert json.loads(second.splitlines()[-1]) == [2, 4, 1, 5, 4, 5]
    assert "progress" in first and "progress" not in second


def test_count_parameters_counts_tied_weights_once():
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10))
    model[1].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    assert (pk.count_parameters(model), pk.count_parameters(model, trainable_only=True)) == (50, 40)


def test_count_parameters_is_unchanged_by_int8_conversion():
    from transformers.pytorch_utils import Conv1D

    shared = nn.Linear(7, 3)
    attention = nn.MultiheadAttention(12, 2), nn.MultiheadAttention(12, 2, kdim=5, vdim=70)
    model = nn.ModuleList([shared, shared, Conv1D(9, 70), *attention, nn.LayerNorm(3)])
    expected = sum(parameter.numel() for parameter in model.parameters())
    pk.convert_to_int8(model)
    assert pk.count_parameters(model) == expected
    pk.convert_int8_model_to_inference_mode(model)
    assert pk.count_parameters(model) == expected
    assert all(parameter.ndim == 1 for parameter in model.parameters())
    assert pk.count_parameters(model, trainable_only=True) == sum(p.numel() for p in model.parameters())


def test_count_parameters_counts_packed_weights():
    layer = pytest.importorskip("bitsandbytes").nn.Linear4bit(64, 128, quant_type="nf4").to("cpu")
    assert layer.weight.numel() == 64 * 64 and pk.count_parameters(layer) == 65 * 128
