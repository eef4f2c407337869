"""Long work on a model's layers shows its progress on a terminal, and is silent anywhere else."""

import functools
import io
import re
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import precision_kit as pk
from precision_kit.int8.conversion import progress
from tests.helpers import run_python


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def slow_work(monkeypatch):
    """Draw each update at once, as if every layer took long."""
    monkeypatch.setattr(progress, "_DELAY", 0)
    monkeypatch.setattr(progress, "_Bar", functools.partial(progress._Bar, mininterval=0))


def output_of_all_conversions(monkeypatch, stream):
    shared, x = nn.Linear(64, 64), torch.randn(4, 64)
    model = nn.Sequential(shared, nn.Linear(64, 64), shared)
    monkeypatch.setattr(sys, "stderr", stream)
    pk.convert_to_int8(model)
    pk.int8_error_report(model, x)
    pk.convert_int8_model_to_inference_mode(model, calibrate=lambda model: model(x))
    pk.convert_to_float(model)
    return stream.getvalue()


def test_a_terminal_sees_each_layer_counted_once(slow_work, monkeypatch):
    output = output_of_all_conversions(monkeypatch, Terminal())
    stages = "Measuring errors", "Calibrating", "Converting to int8", "Converting to float"
    shown = re.findall(r"\r([\w ]+):[^\r]*?(\d+/\d+|\d+layer) \[", output)
    assert shown == [(stage, f"{done}/2") for stage in stages for done in range(3)]
    assert not output.rstrip("\r").rpartition("\r")[2].strip() and "\n" not in output  # The line is erased.


def test_a_log_file_sees_nothing(slow_work, monkeypatch):
    assert output_of_all_conversions(monkeypatch, io.StringIO()) == ""


def test_a_scripts_own_stream_needs_no_isatty(slow_work, monkeypatch):
    log = io.StringIO()
    assert (
        output_of_all_conversions(monkeypatch, SimpleNamespace(write=log.write, getvalue=log.getvalue)) == ""
    )


def test_other_ranks_show_nothing(slow_work, monkeypatch):
    monkeypatch.setattr("precision_kit.distributed.get_rank", lambda: 1)
    assert output_of_all_conversions(monkeypatch, Terminal()) == ""


def test_work_that_ends_before_the_delay_shows_nothing(monkeypatch):
    monkeypatch.setattr(progress, "_DELAY", 3600)
    assert output_of_all_conversions(monkeypatch, Terminal()) == ""


@pytest.mark.slow
def test_a_bar_leaves_no_thread_and_the_start_method_open():
    run_python(
        "-c",
        """
import multiprocessing, sys, threading
import precision_kit as pk

sys.stderr.isatty = lambda: True
pk.convert_int8_model_to_inference_mode(pk.Int8Linear(64, 64))
assert threading.active_count() == 1
multiprocessing.set_start_method("spawn")
""",
    )
