import copy
import dataclasses
import random
from collections import (
    ChainMap,
    Counter,
    OrderedDict,
    UserDict,
    UserList,
    UserString,
    defaultdict,
    deque,
    namedtuple,
)
from collections.abc import Mapping, MutableMapping, Sequence, Set
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from torch.utils._python_dispatch import TorchDispatchMode

import precision_kit as pk

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass
class Batch:
    first: object
    second: object = None


@dataclasses.dataclass(frozen=True, slots=True)
class SlottedBatch:
    first: object
    second: object = None


class Wrapped(MutableMapping):
    """A shallow copy of this shares its storage with the original."""

    def __init__(self, label, store):
        self.label, self._store = label, store

    def __getitem__(self, key):
        return self._store[key]

    def __setitem__(self, key, value):
        self._store[key] = value

    def __delitem__(self, key):
        del self._store[key]

    def __iter__(self):
        return iter(self._store)

    def __len__(self):
        return len(self._store)


class SelfDict(dict):
    def __init__(self, items):
        super().__init__(items)
        self.__dict__ = self


class DotDict(dict):
    __getattr__ = dict.__getitem__
    __setattr__ = dict.__setitem__


class Point(tuple):
    def __new__(cls, x, y):
        return super().__new__(cls, (x, y))


def keyed(make):
    return lambda a, b: make({"first": a, "second": b})


CONTAINERS = {
    "list": lambda a, b: [a, b],
    "tuple": lambda a, b: (a, b),
    "deque": lambda a, b: deque([a, b], maxlen=5),
    "UserList": lambda a, b: UserList([a, b]),
    "immutable_list": lambda a, b: torch.fx.immutable_collections.immutable_list([a, b]),
    "defaultdict": keyed(lambda items: defaultdict(list, items)),
    "Wrapped": keyed(lambda items: Wrapped("label", items)),
    "ChainMap": lambda a, b: ChainMap({"first": a}, {"second": b}),
    **{kind.__name__: kind for kind in (Pair, Point, Batch, SlottedBatch)},
    **{
        kind.__name__: keyed(kind)
        for kind in (dict, OrderedDict, Counter, UserDict, MappingProxyType, SelfDict, DotDict)
    },
}
DTYPES = [
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.int64,
    torch.bool,
    torch.complex64,
]


def random_sample(seed, f):
    """The same nesting for the same seed, built around `f` of each tensor: the walker's oracle."""
    rng = random.Random(seed)

    def tensor():
        return f(torch.full(rng.choice([(), (0,), (2, 3)]), rng.randrange(100)).to(rng.choice(DTYPES)))

    def build(depth):
        roll = rng.random()
        if depth and roll < 0.7:
            return rng.choice(list(CONTAINERS.values()))(build(depth - 1), build(depth - 1))
        if roll < 0.75:
            return rng.choice([set, frozenset])([tensor()])
        return tensor() if roll < 0.92 else rng.choice([None, 3, 2.5, "text", b"bytes", range(3), [], {}])

    return build(4)


def describe(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.device, value.shape, value.tolist()
    if isinstance(value, Mapping):
        return type(value), [(key, describe(item)) for key, item in value.items()]
    if isinstance(value, (Batch, SlottedBatch)):
        return type(value), describe(value.first), describe(value.second)
    if isinstance(value, (Sequence, Set)) and not isinstance(value, str):
        return type(value), [describe(item) for item in value]
    return value


def test_random_nestings_move_there_and_back(device):
    def widened(tensor):
        return tensor.float() if tensor.dtype in DTYPES[:2] else tensor

    for seed in range(300):
        sample = random_sample(seed, lambda t: t)
        before = describe(sample)
        there = pk.move_to_device(sample, device)
        assert describe(there) == describe(random_sample(seed, lambda t: t.to(device)))
        assert describe(pk.move_to_cpu(there)) == describe(random_sample(seed, widened))
        assert describe(pk.move_to_cpu(there, upcast=False)) == before
        assert describe(sample) == before


@pytest.mark.parametrize("name", CONTAINERS)
def test_container_keeps_its_type_and_the_input_is_unchanged(name):
    make, x = CONTAINERS[name], torch.ones(2)
    sample = make(x, "text")
    assert describe(pk.apply_to_sample(torch.neg, sample)) == describe(make(-x, "text"))
    assert describe(sample) == describe(make(torch.ones(2), "text"))


def test_what_a_container_carries_beside_its_items_is_kept():
    x = torch.ones(1)
    state = nn.BatchNorm1d(2).state_dict()
    sample = [state, deque([x], 3), defaultdict(list, a=x), Wrapped("label", {"a": x}), SelfDict({"a": x})]
    moved, queue, default, wrapped, attributes = pk.move_to_device(sample, "meta")
    assert moved._metadata == state._metadata and moved["weight"].is_meta
    assert (queue.maxlen, default.default_factory, wrapped.label) == (3, list, "label")
    assert attributes.a.is_meta and attributes.__dict__ is attributes


def test_dataclass_is_not_initialised_again():
    @dataclasses.dataclass
    class Scaled:
        x: torch.Tensor
        total: torch.Tensor = dataclasses.field(init=False)

        def __post_init__(self):
            self.x = self.x * 2
            self.total = self.x.sum()

    result = pk.apply_to_sample(torch.neg, Scaled(torch.ones(2)))
    assert result.x.tolist() == [-2, -2] and result.total == -4


def test_transformers_containers():
    from transformers import BatchEncoding
    from transformers.modeling_outputs import CausalLMOutput

    x = torch.ones(2)
    sample = BatchEncoding({"input_ids": x}, n_sequences=1), CausalLMOutput(logits=x, hidden_states=(x, x))
    encoding, output = pk.move_to_device(sample, "meta")
    assert type(encoding) is BatchEncoding and encoding.input_ids.is_meta and encoding.n_sequences == 1
    assert type(output) is CausalLMOutput and list(output) == ["logits", "hidden_states"]
    assert output.logits.is_meta and output.logits is output["logits"] is output[0]
    assert output.hidden_states[1].is_meta and output.loss is None
    assert copy.copy(output).logits.is_meta
    assert sample[0].input_ids is x and sample[1].logits is x and sample[1]["logits"] is x


def test_torch_containers():
    packed = pack_sequence([torch.ones(2, 1), torch.ones(3, 1)], enforce_sorted=False)
    packed, peak = pk.move_to_device((packed, torch.ones(2, 2).max(0)), "meta")
    assert type(packed) is PackedSequence and packed.batch_sizes.tolist() == [2, 2, 1]
    assert packed.data.is_meta and packed.sorted_indices.is_meta and packed.unsorted_indices.is_meta
    assert type(peak) is torch.return_types.max and peak.values.is_meta


@pytest.mark.parametrize("sample", [[], (), {}, set(), None, torch.empty(0), torch.tensor(1.0)], ids=repr)
def test_empty_and_scalar_samples_come_back_as_the_same_kind(sample):
    assert describe(pk.move_to_cpu(sample)) == describe(sample)


def test_other_objects_pass_through_untouched():
    leaves = [np.ones(2), UserString("ab"), torch.Size([2]), Batch, Batch(1), nn.Linear(1, 1), iter([1])]
    result = pk.apply_to_sample(torch.neg, leaves)
    assert all(new is old for new, old in zip(result, leaves, strict=True))


def test_what_appears_twice_is_moved_once():
    x, seen = torch.ones(2), []
    shared = [x]
    result = pk.apply_to_sample(lambda t: seen.append(t) or -t, [x, shared, Batch(shared)])
    assert len(seen) == 1 and result[0] is result[1][0] and result[1] is result[2].first


@pytest.mark.parametrize("name", ["list", "dict", "Batch", "Wrapped"])
def test_cycle_is_an_error(name):
    inner = []
    sample = CONTAINERS[name](torch.ones(1), inner)
    inner.append(sample)
    with pytest.raises(ValueError, match=f"cycle: a {name} contains itself"):
        pk.move_to_cpu(sample)


def test_container_that_cannot_be_rebuilt_is_an_error():
    hidden = SimpleNamespace(values=[torch.ones(1)])

    class Opaque(Sequence):
        def __getitem__(self, index):
            return hidden.values[index]

        def __len__(self):
            return 1

    with pytest.raises(TypeError, match="Cannot rebuild a Opaque"):
        pk.apply_to_sample(torch.neg, Opaque())


def test_gradients_flow_unless_detached(device):
    x = torch.ones(2, dtype=torch.float16, device=device, requires_grad=True)
    pk.move_to_cpu([x])[0].sum().backward()
    assert x.grad.tolist() == [1, 1]
    assert not pk.move_to_cpu([x], detach=True)[0].requires_grad


@pytest.mark.parametrize("name", ["list", "tuple", "dict", "OrderedDict", "Pair", "Batch", "ModelOutput"])
def test_compiles_whole_and_once(name):
    from transformers.modeling_outputs import CausalLMOutput

    graphs, make = [], CONTAINERS.get(name, CausalLMOutput)

    def double(sample):
        return pk.apply_to_sample(lambda t: t * 2, sample)

    torch.compiler.reset()
    whole = name != "Batch" or torch.__version__ >= "2.14"  # torch 2.9 cannot trace a dataclass's __dict__.
    compiled = torch.compile(double, fullgraph=whole, backend=lambda graph, _: graphs.append(graph) or graph)
    for _ in range(2):
        x, y = torch.randn(2), torch.randn(3)
        assert describe(compiled(make(x, [y, None, 1]))) == describe(make(x * 2, [y * 2, None, 1]))
    assert len(graphs) == 1 or not whole


def test_bad_arguments(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="no CUDA GPU"):
        pk.move_to_cuda([torch.ones(1)])
    with pytest.raises(ValueError, match="'cpu': use move_to_device"):
        pk.move_to_cuda([], "cpu")
    with pytest.raises(TypeError, match="f must be callable, got list"):
        pk.apply_to_sample([], torch.neg)


@pytest.fixture
def gpu_events(monkeypatch):
    """Fake CUDA tensors, and a list of the copies and waits that they cause."""
    events = []

    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if func.overloadpacket.__name__ in ("_to_copy", "clone"):
                blocks = not (kwargs or {}).get("non_blocking")
                events.append((f"{args[0].device} to {result.device}", result.dtype, blocks))
            return result

    def current_stream(gpu):
        return SimpleNamespace(synchronize=lambda: events.append(f"wait for {gpu}"))

    with FakeTensorMode(), Copies():
        monkeypatch.setattr(torch.cuda, "current_stream", current_stream)
        yield events


def test_download_crosses_at_half_width_and_is_read_only_after_one_wait(gpu_events):
    half, whole = (torch.empty(2, dtype=dtype, device="cuda:0") for dtype in (torch.float16, torch.int64))
    result = pk.move_to_cpu({"a": half, "b": [whole, half], "c": torch.empty(1)})
    assert gpu_events == [
        ("cuda:0 to cpu", torch.float16, False),
        ("cuda:0 to cpu", torch.int64, False),
        "wait for cuda:0",
        ("cpu to cpu", torch.float32, True),
        ("cpu to cpu", torch.int64, True),
    ]
    assert result["a"] is result["b"][1]


def test_move_to_device_waits_when_the_target_is_the_cpu(gpu_events):
    assert pk.move_to_device([torch.empty(2, dtype=torch.float16, device="cuda:0")], "cpu")[0].itemsize == 2
    assert "wait for cuda:0" in gpu_events


@pytest.mark.parametrize("target", [0, "cuda:0", torch.device("cuda", 0)])
def test_upload_does_not_block(gpu_events, monkeypatch, target):
    x = torch.empty(2)
    with monkeypatch.context() as patch:
        patch.setattr("precision_kit.samples.torch.cuda.is_available", lambda: True)
        pk.move_to_cuda([x, x], target)
    assert gpu_events == [("cpu to cuda:0", torch.float32, False)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_torchvisions_tensor_subclasses_keep_their_class(dtype, device):
    from torchvision.tv_tensors import BoundingBoxes

    boxes = BoundingBoxes(torch.ones(1, 4, dtype=dtype), format="XYXY", canvas_size=(4, 6))
    (back,) = pk.move_to_cpu(pk.move_to_device([boxes], device), detach=True)
    assert type(back) is BoundingBoxes and back.canvas_size == (4, 6) and back.dtype == torch.float32


@pytest.mark.parametrize("wrap", [lambda item: [item], lambda item: OrderedDict(item=item)])
def test_nesting_is_taken_up_to_the_limit_and_refused_past_it(wrap):
    sample, seen = torch.zeros(1), []
    for _ in range(256):
        sample = wrap(sample)
    pk.apply_to_sample(seen.append, sample)
    assert len(seen) == 1
    with pytest.raises(ValueError, match="more than 256 deep"):
        pk.move_to_cpu(wrap(sample))
