from types import SimpleNamespace

import pytest
import torch
from torch import nn

from precision_kit import amp
from tests.amp.toys import batch, network

FP16, FP32 = torch.float16, torch.float32


def dtypes(*args, **kwargs):
    return [tensor.dtype for tensor in (*args, *kwargs.get("more", ()))]


def test_decorators_cast_arguments_at_o1(device):
    amp.initialize(network(device))
    half, full, ids = (torch.ones(1, dtype=dtype, device=device) for dtype in (FP16, FP32, torch.int64))
    assert amp.half_function(dtypes)(full, ids, more=[full]) == [FP16, torch.int64, FP16]
    assert amp.float_function(dtypes)(half, ids, more=(half,)) == [FP32, torch.int64, FP32]
    assert amp.promote_function(dtypes)(half, more=[full]) == [FP32, FP32]
    assert amp.promote_function(dtypes)(half, half, ids) == [FP16, FP16, torch.int64]


@pytest.mark.parametrize("options", [None, {"opt_level": "O0"}, {"opt_level": "O2"}, {"enabled": False}])
def test_decorators_do_nothing_outside_o1(options):
    if options is not None:
        amp.initialize(network(), **options)
    for decorator in (amp.half_function, amp.float_function, amp.promote_function):
        with amp.disable_casts():
            pass
        assert decorator(dtypes)(torch.ones(1).half(), torch.ones(1)) == [FP16, FP32]


def test_decorated_methods_cover_their_weights(device):
    class Exact(nn.Linear):
        forward = amp.float_function(nn.Linear.forward)

    class Quick(nn.Linear):
        forward = amp.half_function(nn.Linear.forward)

    model, x = nn.Sequential(nn.Linear(4, 4), Exact(4, 4)).to(device), batch(0, device)
    amp.initialize(model)
    with torch.autocast(device.type, FP16):
        hidden = model[0](x)
    assert torch.equal(model(x), nn.functional.linear(hidden.float(), model[1].weight, model[1].bias))
    assert Quick(4, 4).to(device)(x).dtype == FP16


def test_disable_casts_nests(device):
    class Model(nn.Linear):
        def forward(self, x):
            with amp.disable_casts():
                with amp.disable_casts():
                    pass
                inside = [super().forward(x).dtype, *amp.half_function(dtypes)(x)]
            return [*inside, super().forward(x).dtype]

    model, x = amp.initialize(Model(4, 4).to(device)), batch(0, device)
    assert model(x) == [FP32, FP32, FP16]
    with amp.disable_casts():
        assert model(x) == [FP32, FP32, FP32]


def test_registration_before_and_after_initialize():
    module, mixed = SimpleNamespace(a=dtypes, b=dtypes, c=dtypes), (torch.ones(1).half(), torch.ones(1))
    amp.register_half_function(module, "a")
    amp.register_float_function(module, "b")
    amp.initialize(network(), opt_level="O2")
    assert module.a is dtypes
    amp.initialize(network(), opt_level="O1")
    amp.register_promote_function(module, "c")
    assert (module.a(*mixed), module.b(*mixed), module.c(*mixed)) == ([FP16] * 2, [FP32] * 2, [FP32] * 2)
    amp.register_float_function(module, "a")
    assert module.a(*mixed) == [FP32] * 2
    with pytest.raises(ValueError, match="torch has no function named 'einsun'"):
        amp.register_half_function(torch, "einsun")
    with pytest.raises(TypeError, match="Only a function"):
        amp.half_function(True)


@pytest.mark.slow
def test_a_decorated_method_compiles():
    class Exact(nn.Linear):
        @amp.float_function
        def forward(self, x):
            return super().forward(x)

    model = amp.initialize(nn.Sequential(nn.Linear(4, 4), Exact(4, 4)))
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(batch(0)), model(batch(0)))
