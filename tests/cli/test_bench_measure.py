"""The benchmark's instruments: its checks, its turns and its clocks."""

import gc
import types
import warnings

import pytest
import torch
from torch import nn

from precision_kit.cli.bench import checks, clocks, text
from precision_kit.cli.bench.case import Case, Contender, Target, Trial
from precision_kit.cli.bench.measure import has_failed, measure
from precision_kit.cli.bench.recipes import compile_strictly


@pytest.fixture(autouse=True)
def _no_collection(monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda *_: None)  # Slow in a process that holds a test suite.


@pytest.mark.parametrize("value", [0.0, float("nan"), float("inf")])
def test_one_bad_tile_in_a_large_matrix_fails_the_comparison(value):
    expected = torch.randn(5000, 256)
    actual = expected.clone()
    assert checks.compare([actual], [expected], 0) == 0
    actual[-1, -16:] = value
    with pytest.raises(checks.WrongResult):
        checks.compare([expected, actual], [expected, expected], checks.INT8_LIMIT)


def test_the_comparison_does_not_broadcast_and_returns_the_error():
    expected = torch.ones(4, 8)
    with pytest.raises(checks.WrongResult, match="shape"):
        checks.compare([expected[:1]], [expected], 1)
    assert checks.compare([expected * 1.01], [expected], 0.02) == pytest.approx(0.01, rel=1e-3)


def test_only_int8_products_that_succeed_are_counted():
    from torch._higher_order_ops.out_dtype import out_dtype

    a = torch.ones(32, 32, dtype=torch.int8)

    def retried_in_float():
        try:
            torch._int_mm(a, a[:8])
        except RuntimeError:
            (a + a).float() @ (a == a).float()

    checks.require_int8(lambda: torch._int_mm(a, a), 1)
    checks.require_int8(lambda: out_dtype(torch.ops.aten.mm.default, torch.int32, a, a), 1)
    with pytest.raises(checks.NotInt8, match="ran 0 int8 products, not 1"):
        checks.require_int8(retried_in_float, 1)


@pytest.fixture
def quick_compile(monkeypatch):
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, options, **kwargs: real(f, backend="eager", **kwargs))
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def test_compiled_never_means_eager(quick_compile):
    forward = compile_strictly(nn.ReLU())
    assert forward(torch.tensor([-1.0])) == 0
    with torch.compiler.set_stance("force_eager"), pytest.raises(RuntimeError, match="eager mode"):
        forward(torch.ones(1))
    with (
        torch._dynamo.config.patch(recompile_limit=1),
        pytest.raises(Exception, match=r"(?i)limit|fullgraph"),
    ):
        forward(torch.ones(2))


HOSTS_TIME = 7.0


class ScriptedClock(clocks.CpuClock):
    """Takes each trial's result for its time."""

    def sample(self, trial, calls, timing):
        seconds = trial.run()
        return clocks.Sample(seconds, host_bound=seconds == HOSTS_TIME)


def contender(name, run, **options):
    return Contender(name, lambda: Trial(run, lambda _: 0.0), **options)


def measured(*contenders, rounds=3, targets=(), skip=()):
    return measure(Case("case", lambda: list(contenders), "call", targets), ScriptedClock(), rounds, skip)


def failing(error, after=0):
    calls = iter(range(after))

    def run():
        if next(calls, None) is None:
            raise error
        return 1.0

    return run


def test_each_case_has_the_whole_recompile_limit(quick_compile):
    def compiled(size):
        forward = compile_strictly(nn.ReLU())
        return contender("compiled", lambda: forward(torch.ones(size)).sum().item(), compiled=True)

    with torch._dynamo.config.patch(recompile_limit=1):
        assert [measured(compiled(size))["contenders"][0]["status"] for size in (1, 2)] == ["ok", "ok"]


def test_contenders_take_turns_and_ratios_pair_the_rounds():
    order = []

    def scripted(name, times, **options):
        times = iter([99.0] * 5 + times)  # Three calls before the check, and two rounds of warm-up.
        return contender(name, lambda: order.append(name) or next(times), **options)

    targets = Target("b", "a", 2, "CPU"), Target("b", "absent", 2, "CPU")
    result = measured(scripted("a", [2.0, 30.0, 4.0]), scripted("b", [1.0, 10.0, 1.0]), targets=targets)
    assert "".join(order[-6:]) == "abbaab"
    expected = {"median": 3.0, "low": 2.5, "high": 3.5}
    assert result["contenders"][1]["speed"] == expected
    assert [target["measured"] for target in result["targets"]] == [expected, None]
    assert gc.isenabled()


def test_the_report_says_when_the_host_set_a_time():
    result = measured(contender("a", lambda: 1.0), contender("b", lambda: HOSTS_TIME))
    assert ["the host set this time" in line for line in text.case_lines(result).splitlines()] == [
        False,
        True,
    ]


def test_bandwidth_ratios_count_the_bytes():
    result = measured(contender("a", lambda: 1.0, moved_bytes=4), contender("b", lambda: 1.0, moved_bytes=3))
    assert result["contenders"][1]["speed"]["median"] == 0.75


@pytest.mark.parametrize("after", [0, 6], ids=["at once", "while timed"])
@pytest.mark.parametrize("library", ["precision_kit", "torchao"])
@pytest.mark.parametrize(
    ("error", "status"),
    [
        (AssertionError(), "failed"),
        (ModuleNotFoundError("No module named 'triton'", name="triton"), "failed"),
        (torch.OutOfMemoryError("Tried to allocate 9 GiB"), "out of memory"),
        (RuntimeError("CUBLAS_STATUS_ALLOC_FAILED"), "out of memory"),
    ],
)
def test_a_failure_is_listed_and_only_ours_fails_the_case(error, status, library, after):
    result = measured(
        contender("float", lambda: 1.0, library="torch"),
        contender("broken", failing(error, after), library=library),
        contender("last", lambda: 0.5),
    )
    assert [record["status"] for record in result["contenders"]] == ["ok", status, "ok"]
    assert [record.get("speed", {}).get("median") for record in result["contenders"]] == [1, None, 2]
    assert has_failed(result) == (library == "precision_kit")


@pytest.mark.parametrize(("error", "fails"), [(torch.OutOfMemoryError(), False), (ValueError(), True)])
def test_nothing_runs_without_its_baseline(error, fails):
    result = measured(contender("float", failing(error), library="torch"), contender("ours", lambda: 1.0))
    assert (result["contenders"][1]["status"], has_failed(result)) == ("not run", fails)


def test_ours_is_not_blamed_where_nothing_compiles():
    contenders = (
        contender("float", lambda: 1.0, library="torch"),
        contender("float compiled", failing(RuntimeError("no compiler")), library="torch", compiled=True),
        contender("ours compiled", failing(RuntimeError()), compiled=True, needs="float compiled"),
    )
    result = measured(*contenders)
    assert (result["contenders"][2]["status"], has_failed(result)) == ("not run", False)
    assert len(measured(*contenders, skip=["compile"])["contenders"]) == 1


def test_a_kernels_warning_is_kept():
    def build():
        warnings.warn("a slower path runs", RuntimeWarning, stacklevel=1)
        return Trial(lambda: 1.0, lambda _: 0.0)

    assert measured(Contender("ours", build))["contenders"][0]["warnings"] == ["a slower path runs"]


def test_peak_memory_is_the_most_held_at_once(device):
    def run():
        for size in (1024, 4096, 2048):
            torch.empty(size, dtype=torch.uint8, device=device)

    clock = clocks.CudaClock(device) if device.type == "cuda" else clocks.CpuClock()
    assert clock.peak_bytes(Trial(run, None)) == 4096


def test_the_cpu_clock_does_not_time_the_preparation(monkeypatch):
    log = []
    monkeypatch.setattr(clocks, "time", types.SimpleNamespace(perf_counter=lambda: len(log)))
    trial = Trial(lambda: log.append("run"), None, lambda: log.append("prepare"))
    assert clocks.CpuClock().sample(trial, 5, "kernel") == (1, False)
    assert clocks.CpuClock().sample(trial._replace(prepare=None), 5, "call") == (1, False)
    assert log == ["prepare"] + ["run"] * 6


class SimulatedGpu:
    """A host and a stream, in microseconds. A kernel starts once it is queued and the stream is free."""

    def __init__(self):
        self.host = self.stream = 0.0
        self.cold = False

    def launch(self, host, warm, cold):
        self.host += host
        self.stream = max(self.stream, self.host) + (cold if self.cold else warm)
        self.cold = False

    def sum(self):
        self.launch(5, 90, 90)
        self.cold = True

    def event(self, enable_timing):
        event = types.SimpleNamespace()
        event.record = lambda: setattr(event, "time", max(self.stream, self.host))
        event.query = lambda: event.time <= self.host
        event.synchronize = lambda: setattr(self, "host", max(self.host, event.time))
        event.elapsed_time = lambda end: (end.time - event.time) / 1e3 if end.query() else None
        return event


@pytest.fixture
def simulated(monkeypatch):
    gpu = SimulatedGpu()
    monkeypatch.setattr(torch.cuda, "Event", gpu.event)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(L2_cache_size=2**27)
    )
    clock = clocks.CudaClock(torch.device("meta"))
    assert clock._filler.nbytes >= 2 * 2**27
    clock._filler = gpu
    return gpu, clock


@pytest.mark.parametrize(
    ("host", "timing", "expected", "host_bound"),
    [(10, "kernel", 30, False), (500, "kernel", 30, False), (5000, "kernel", 2305, True),
     (10, "call", 30, False), (500, "call", 500, True), (25, "host", 25, True)],
)  # fmt: skip
def test_the_cuda_clock_on_a_simulated_stream(simulated, host, timing, expected, host_bound):
    gpu, clock = simulated
    trial = Trial(lambda: gpu.launch(host, warm=20, cold=30), None)
    assert clock.sample(trial, 10, timing) == (pytest.approx(expected * 1e-6), host_bound)


def test_the_cuda_clock_prepares_every_attempt_outside_the_events(simulated):
    (gpu, clock), log = simulated, []
    trial = Trial(
        lambda: log.append("run") or gpu.launch(1000, 20, 30),
        None,
        lambda: log.append("prepare") or gpu.launch(400, 50, 50),
    )
    assert clock.sample(trial, 1, "kernel").seconds == pytest.approx(30e-6)
    assert log == ["prepare", "run"] * 3


def test_the_cuda_clocks_memory_and_health(simulated, monkeypatch):
    clock, memory = simulated[1], {"peak": 900}
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: 100)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: memory["peak"])
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: memory.update(peak=100))
    assert clock.peak_bytes(Trial(lambda: memory.update(peak=max(memory["peak"], 130)), None)) == 30
    monkeypatch.setattr(torch.cuda, "synchronize", failing(RuntimeError("illegal memory access"), after=1))
    assert [clock.is_alive(), clock.is_alive()] == [True, False]
