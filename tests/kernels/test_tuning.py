import json

import pytest
import torch

from precision_kit.kernels import checks, reference, tuning

CPU = torch.device("cpu")


def choose(times, problem="a problem", wrong=()):
    timed = []

    def check(name):
        if name in wrong:
            raise checks.MismatchError("it is wrong")

    def time(name):
        timed.append(name)
        return times[name]

    return tuning.choose(problem, list(times), check, time), timed


def cache_file():
    (path,) = tuning.cache_directory().rglob("*.json")
    return path


def test_the_fastest_wins_and_is_remembered():
    times = {"a": 2.0, "b": 1.0, "c": 0.99}  # The last is within the noise.
    assert choose(times) == ("b", ["a", "b", "c"])
    assert choose(times) == ("b", [])
    assert json.loads(cache_file().read_text())["milliseconds"] == times
    assert choose(times, problem="another")[1] and choose({**times, "d": 0.1})[0] == "d"


def test_a_stored_choice_is_checked_again():
    times = {"a": 2.0, "b": 1.0}
    choose(times)
    with pytest.warns(RuntimeWarning, match="'b' failed.*it is wrong") as caught:
        assert choose(times, wrong="b") == ("a", ["a"])
    assert len(caught) == 1 and choose(times) == ("a", [])


@pytest.mark.parametrize(
    "damage", [b"", b'{"choice": "b', b"\xff\xfe\xfd", b"[]", b"null", b'{"choice": ["a"]}']
)
def test_a_damaged_cache_costs_a_retune(damage):
    times = {"a": 2.0, "b": 1.0}
    choose(times)
    cache_file().write_bytes(damage)
    assert choose(times) == ("b", ["a", "b"])
    assert choose(times) == ("b", [])


def test_an_unwritable_cache_costs_a_retune():
    tuning.cache_directory().write_text("a file, where the directory should be")
    for _ in range(2):
        assert choose({"a": 2.0, "b": 1.0}) == ("b", ["a", "b"])


def test_lack_of_memory_condemns_no_kernel():
    def check(name):
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        tuning.choose("a problem", ["a"], check, lambda name: 1.0)


def test_a_candidate_that_could_not_be_tried_keeps_a_slower_choice_off_the_disk():
    def check(name):
        if name == "fast":
            raise OSError(28, "No space left on device")

    times = {"slow": 2.0, "fast": 1.0}
    with pytest.warns(RuntimeWarning, match="this process only.*No space left"):
        assert tuning.choose("a problem", list(times), check, times.get) == "slow"
    assert choose(times) == ("fast", ["slow", "fast"])


def test_interrupted_work_is_tried_ever_less_often():
    retries, attempts = tuning.Retries(), []

    def work():
        attempts.append(call)
        raise torch.OutOfMemoryError

    for call in range(1, 4000):  # noqa: B007
        retries.attempt("key", "Work", work)
    assert attempts == [2**power for power in range(12)] + [3072]


def test_the_cache_directory(monkeypatch, tmp_path):
    monkeypatch.delenv("PRECISION_KIT_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert tuning.cache_directory() == tmp_path / "xdg" / "precision_kit"
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert tuning.cache_directory() == tmp_path / ".cache" / "precision_kit"


@pytest.mark.parametrize("m", [5, 257, 1000])
@pytest.mark.parametrize("fault", [0.01, float("nan")])
def test_the_product_check_sees_any_wrong_tile(m, fault):
    probe = checks.MatmulProbe(m, 8, 64, torch.float16, torch.float16, CPU)
    probe.check(reference.matmul)
    for top in range(0, m, 16):
        out = reference.matmul(*probe.arguments)
        out[top : top + 16] += fault
        with pytest.raises(checks.MismatchError):
            probe.check(lambda *arguments, out=out: out)


@pytest.mark.parametrize("fault", ["unrotated", "drops NaN", "truncates", "column scale", "sums"])
def test_the_quantizer_check_sees(fault):
    def quantize(x):
        results = list(
            reference.quantize_both(x.nan_to_num() if fault == "drops NaN" else x, fault != "unrotated", True)
        )
        if fault == "truncates":
            results[0] -= results[0].sign() * (torch.rand(results[0].shape) < 0.5)
        results[3] *= 1.1 if fault == "column scale" else 1
        results[4] += fault == "sums"
        return results

    checks.check_quantize(
        lambda x: reference.quantize_both(x, True, True), (70, 130), torch.float16, CPU, rotate=True
    )
    with pytest.raises(checks.MismatchError):
        checks.check_quantize(quantize, (70, 130), torch.float16, CPU, rotate=True)
