import random

import numpy as np
import pytest
import torch
from timm.models import _features as timm_features

from precision_kit import feature_take_indices, out_indices_as_tuple


def valid_cases(count):
    rng = random.Random(0)
    for _ in range(count):
        n = rng.randint(1, 30)
        some = [rng.randrange(-n, n) for _ in range(rng.randint(1, 6))]
        yield n, rng.choice([None, rng.randint(1, n), some, some])


def test_equal_to_timm():
    for n, indices in valid_cases(1000):
        for as_set in (False, True):
            expected = timm_features.feature_take_indices(n, indices, as_set)
            assert feature_take_indices(n, indices, as_set) == expected
        if indices is not None:
            assert out_indices_as_tuple(indices) == timm_features._out_indices_as_tuple(indices)


def test_scripted():
    def both(n: int, indices: int | list[int] | None):
        return feature_take_indices(n, indices), out_indices_as_tuple(1 if indices is None else indices)

    scripted = torch.jit.script(both)
    for n, indices in valid_cases(100):
        taken, as_list = scripted(n, indices)
        assert taken == timm_features.feature_take_indices(n, indices)
        assert tuple(as_list) == timm_features._out_indices_as_tuple(indices or 1)
    with pytest.raises(torch.jit.Error, match="index -6 is out of range: pass indices from -5 to 4"):
        scripted(5, [-6])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("indices", [None, 2, [0, -1], (3, 1, 1)], ids=str)
def test_compiled_whole(indices, dynamic):
    def pick(x, take, as_tuple):
        taken, last = take(x.shape[0], indices)
        members = take(5, indices, True)[0]
        rows = [x[i] for i in (*taken, last, *as_tuple(indices or 1))]
        return torch.stack(rows + [x[i] for i in range(5) if i in members])

    torch.compiler.reset()
    x = torch.randn(5, 2)
    compiled = torch.compile(pick, fullgraph=True, backend="eager", dynamic=dynamic)
    expected = pick(x, timm_features.feature_take_indices, timm_features._out_indices_as_tuple)
    assert torch.equal(compiled(x, feature_take_indices, out_indices_as_tuple), expected)


@pytest.mark.parametrize(
    ("indices", "expected"),
    [
        (np.int64(2), [3, 4]),
        (np.array(2), [3, 4]),
        ([np.int32(-1)], [4]),
        (np.array([2]), [2]),
        (torch.tensor([2, -1]), [2, 4]),
        (range(2), [0, 1]),
    ],
)
def test_other_integer_types_give_plain_ints(indices, expected):
    taken, last = feature_take_indices(np.int64(5), indices)
    assert (taken, last) == (expected, max(expected))
    assert {type(index) for index in (*taken, last, *out_indices_as_tuple(indices))} == {int}


@pytest.mark.parametrize(
    ("indices", "error", "message"),
    [
        (True, TypeError, "got True.*-5 to 4"),
        ([True], TypeError, "got True.*-5 to 4"),
        (np.array([True]), TypeError, "True.*-5 to 4"),
        ([1.5], TypeError, "got 1.5.*-5 to 4"),
        ("12", TypeError, "got '12'.*-5 to 4"),
        ([], ValueError, r"\[\] selects nothing.*-5 to 4"),
        ([-6], ValueError, "index -6 .*-5 to 4"),
        ([5], ValueError, "index 5 .*-5 to 4"),
        (0, ValueError, "indices=0 .*1 to 5"),
        (-1, ValueError, r"indices=-1 .*1 to 5.*\[-1\]"),
        (6, ValueError, "indices=6 .*1 to 5"),
    ],
)
def test_errors_quote_the_value_and_the_range(indices, error, message):
    with pytest.raises(error, match=message):
        feature_take_indices(5, indices)


@pytest.mark.parametrize("indices", [None, True, [1.5], 0, -1, []], ids=str)
def test_out_indices_refuses(indices):
    with pytest.raises((TypeError, ValueError), match=r"got (None|True|1\.5)|selects nothing"):
        out_indices_as_tuple(indices)


def test_no_features():
    with pytest.raises(ValueError, match="num_features is 0"):
        feature_take_indices(0)
