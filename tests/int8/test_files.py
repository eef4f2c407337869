import copy
import hashlib
import json
import types

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import precision_kit as pk
from tests.helpers import ROOT, llm_int8, relative_error
from tests.int8.format_model import SIGNAL, TOKENS, FormatModel, NewKindsModel, converted

VERSION_1 = ROOT / "tests/data/int8_v1.safetensors"
VERSION_1_FLOAT = ROOT / "tests/data/int8_v1_float.safetensors"  # The weights before, and the output after.
NEW_KINDS = ROOT / "tests/data/int8-new-kinds"  # Release 0.1 wrote the files named v1.


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.int8"  # torch.load would take the ending .safetensors at its word.


def opened(path):
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["precision_kit.int8"])
    return safetensors.torch.load(path.read_bytes()), header


def on_meta():
    with torch.device("meta"):
        return FormatModel().eval()


def assert_same_state(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("target", ["float", "meta", "training", "inference"])
def test_round_trip(target, dtype, path, device):
    model, tokens = pk.convert_int8_model_to_inference_mode(converted(dtype).to(device)), TOKENS.to(device)
    pk.save_int8(model, path)
    fresh = on_meta() if target == "meta" else FormatModel().to(device, dtype).eval()
    if target in ("training", "inference"):
        pk.convert_to_int8(fresh)
    if target == "inference":
        pk.convert_int8_model_to_inference_mode(fresh)
    rng = torch.get_rng_state()
    assert pk.load_int8(fresh, str(path), device=device) is fresh
    path.write_bytes(bytes(path.stat().st_size))  # The model must not depend on the file any longer.

    assert torch.equal(fresh(tokens), model(tokens)) and torch.equal(torch.get_rng_state(), rng)
    assert_same_state(fresh, model)
    assert fresh.head.weight is fresh.embed.weight and fresh.again is fresh.shared
    assert repr(fresh) == repr(model) and fresh.plain.weight.dtype == dtype


def test_a_model_that_still_trains_is_saved_without_changing(path):
    model = converted()
    before = copy.deepcopy(model)
    pk.save_int8(model, path)
    assert_same_state(model, before)
    assert torch.equal(pk.load_int8(on_meta(), path)(TOKENS), model(TOKENS))
    tensors, header = opened(path)
    assert header["aliases"]["head.weight"] == "embed.weight" and "again.weight_int8" not in tensors


def test_a_built_model_keeps_its_dtype_and_parameters(path):
    pk.save_int8(converted(), path)
    model = FormatModel().half()
    embedding = model.embed.weight
    pk.load_int8(model, path)
    assert model.embed.weight is embedding and embedding.dtype == model.plain.weight.dtype == torch.float16
    assert model.plain.weight_scale.dtype == torch.float32


def test_a_single_layer_and_views_of_one_storage(path):
    def make():
        layer = nn.Linear(8, 8)
        layer.register_buffer("whole", torch.randn(4, 4))
        layer.register_buffer("turned", layer.whole.t())
        layer.register_buffer("part", layer.whole[1])
        layer.register_buffer("nothing", torch.empty(0))
        return layer

    layer = make()
    pk.convert_to_int8(layer)
    pk.save_int8(layer, path)
    assert_same_state(pk.load_int8(make(), path), pk.convert_int8_model_to_inference_mode(layer))


def test_wrappers_leave_no_trace_in_the_file(path):
    def wrapped(model):
        model.conv = torch.compile(model.conv, backend="eager")
        model.norm = torch.compile(model.norm, backend="eager")
        model.down = checkpoint_wrapper(model.down)
        return torch.compile(nn.DataParallel(model), backend="eager")

    model = converted()
    pk.save_int8(wrapped(copy.deepcopy(model)), path)
    assert torch.equal(pk.load_int8(on_meta(), path)(TOKENS), model(TOKENS))
    fresh = FormatModel().eval()
    pk.load_int8(wrapped(fresh), path)
    with torch.compiler.set_stance("force_eager"):
        assert torch.equal(fresh.cpu()(TOKENS), model(TOKENS))


def test_the_version_1_file_keeps_its_meaning():
    assert hashlib.sha256(VERSION_1.read_bytes()).hexdigest().startswith("b6e29f62927e099b")
    weights = safetensors.torch.load_file(VERSION_1_FLOAT)
    model = pk.load_int8(on_meta(), VERSION_1)
    assert relative_error(model(TOKENS), weights.pop("output")) < 0.005  # A code may round the other way.
    assert model.plain.config == pk.Int8Config(rotate=False, weight_scale="tensor")
    assert model.conv.config == pk.Int8Config(grad_input=False)
    state = pk.convert_to_float(model).state_dict()
    assert state.keys() == weights.keys()
    assert all(
        (state[key] - value).norm() <= 0.01 * value.float().norm()
        for key, value in weights.items()
        if value.dim()
    )


def stored_output(version):
    return safetensors.torch.load_file(NEW_KINDS / f"{version}_output.safetensors")["out"]


def test_the_version_2_file_keeps_its_meaning():
    with torch.device("meta"):
        model = NewKindsModel()
    pk.load_int8(model, NEW_KINDS / "v2.safetensors")
    assert sum(key.endswith("_input_scale") for key in model.state_dict()) == 5
    assert relative_error(model(SIGNAL), stored_output("v2")) < 0.005  # A code may round the other way.
    namespace = {}
    exec((ROOT / "docs/int8-format.md").read_text().split("```python\n")[1].split("```")[0], namespace)
    matrix = torch.from_numpy(namespace["read_matrix"](NEW_KINDS / "v2.safetensors", "patches"))
    assert relative_error(matrix, model.patches.weight.flatten(1)) < 1e-6


def new_kinds_model(form):
    with torch.device("meta" if "meta" in form else "cpu"):
        model = NewKindsModel()
    if form != "float":
        pk.convert_to_int8(model)
    return pk.convert_int8_model_to_inference_mode(model) if "inference" in form else model


@pytest.mark.parametrize("form", ["float", "training", "inference", "meta inference"])
@pytest.mark.parametrize("name", ["v1.safetensors", "v1_state_dict.pt"])
def test_old_files_load_where_their_float_layers_now_convert(form, name):
    model = pk.load_int8(new_kinds_model(form), NEW_KINDS / name)
    assert relative_error(model(SIGNAL), stored_output("v1")) < 0.005
    assert type(model) is NewKindsModel and type(model.bypassed) is nn.Linear


@pytest.mark.parametrize("form", ["training", "inference"])
def test_old_state_dicts_and_checkpoints_load_there_too(form):
    models = new_kinds_model(form), new_kinds_model(form)
    models[0].load_state_dict(torch.load(NEW_KINDS / "v1_state_dict.pt"))
    pk.load_checkpoint(NEW_KINDS / "v1_checkpoint.pt", model=models[1])
    assert all(relative_error(model(SIGNAL), stored_output("v1")) < 0.02 for model in models)


def test_the_stored_file_with_checksums_is_verified(path):
    data = (ROOT / "tests/data/int8_v1_checksums.safetensors").read_bytes()
    path.write_bytes(data)
    assert_same_state(pk.load_int8(on_meta(), path), pk.load_int8(on_meta(), VERSION_1))
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(ValueError, match="checksum"):
        pk.load_int8(on_meta(), path)


def test_the_reader_in_the_format_page_needs_only_numpy():
    page = (ROOT / "docs/int8-format.md").read_text()
    namespace = {}
    exec(page.split("```python\n")[1].split("```")[0], namespace)
    original = safetensors.torch.load_file(VERSION_1_FLOAT)
    for layer, matrix in [("plain", "weight"), ("conv", "weight"), ("cross", "k_proj_weight")]:
        values = torch.from_numpy(namespace["read_matrix"](VERSION_1, layer, matrix))
        expected = original[f"{layer}.{matrix}"]
        assert relative_error(values, expected.t() if layer == "conv" else expected) < 0.01


def edited(change):
    def damage(path):
        tensors, header = opened(path)
        del header["has_checksums"]  # As release 0.1.0 wrote it.
        change(tensors, header)
        safetensors.torch.save_file(tensors, path, {"precision_kit.int8": json.dumps(header)})

    return damage


def untie(key):
    def change(tensors, header):
        tensors[key] = tensors[header["aliases"].pop(key)] * 2

    return edited(change)


DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-10]),
    "truncated, damaged": lambda path: path.write_bytes(path.read_bytes()[:100]),
    "is empty": lambda path: path.write_bytes(b""),
    "version 3.*upgrade": edited(lambda t, h: (h.clear(), h.update(version=3))),
    "down.weight_scale is missing.*scales": edited(lambda t, h: t.pop("down.weight_scale")),
    "down.weight_rotation is missing": edited(lambda t, h: t.pop("down.weight_rotation")),
    "weight_rotation is 128": edited(lambda t, h: t["down.weight_rotation"].fill_(128)),
    "different rotations": edited(lambda t, h: t["cross.k_proj_weight_rotation"].zero_()),
    "weight_scale is torch.float16": edited(
        lambda t, h: t.update({"down.weight_scale": torch.ones(16).half()})
    ),
    r"weight_scale has shape \(1,\)": edited(lambda t, h: t.update({"down.weight_scale": torch.ones(1)})),
    r"norm.bias has shape \(6,\)": edited(lambda t, h: t.update({"norm.bias": torch.ones(6)})),
    "norm.bias is torch.int8": edited(lambda t, h: t.update({"norm.bias": t["norm.bias"].char()})),
    "lacks norm.bias": edited(lambda t, h: t.pop("norm.bias")),
    "holds extra, for which": edited(lambda t, h: t.update(extra=torch.ones(1))),
    "names a missing tensor": edited(lambda t, h: t.pop("embed.weight")),
    "metadata is damaged": edited(lambda t, h: h["layers"]["down"].pop("config")),
    "tied in the model": untie("head.weight"),
    "different values for shared, again": untie("again.weight_scale"),
    "checksums are gone": edited(lambda t, h: h.update(has_checksums=True)),
    "checksum of .* does not match": lambda path: path.write_bytes(path.read_bytes()[:-2048] + bytes(2048)),
    "header is too large": lambda path: path.write_bytes((10**8 + 1).to_bytes(8, "little") + b"{}"),
    "no int8 layer": lambda path: torch.save(FormatModel().state_dict(), path),
    "Python objects": lambda path: torch.save(nn.Linear(2, 2), path),
    "not a state dict": lambda path: torch.save([1], path),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_file_names_the_cause_and_changes_nothing(message, path):
    pk.save_int8(converted(), path)
    DAMAGE[message](path)
    model = FormatModel()
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=f"model.int8: .*{message}"):
        pk.load_int8(model, path)
    assert_same_state(model, before)
    assert repr(model) == repr(before)


def test_a_wrong_width_is_noticed_though_padding_hides_it(path):
    layer = pk.Int8Linear(20, 4)
    pk.save_int8(layer, path)
    with pytest.raises(ValueError, match=r"\(4, 20\).* in the file and .*\(4, 21\)"):
        pk.load_int8(nn.Linear(21, 4), path)
    with pytest.raises(ValueError, match=r"cannot convert here: its weight is torch\.float64"):
        pk.load_int8(nn.Linear(20, 4).double(), path)


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    model = converted()
    pk.save_int8(model, path)
    before = path.read_bytes()

    def full_disk(tensors, name, metadata):
        name.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(safetensors.torch, "save_file", full_disk)
    with pytest.raises(OSError, match="No space"):
        pk.save_int8(model, path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_the_file_is_as_readable_as_any_other(path):
    pk.save_int8(converted(), path)
    path.with_name("other").touch()
    assert path.stat().st_mode == path.with_name("other").stat().st_mode


def test_a_tied_weight_may_be_stored_under_one_name(path):
    model = pk.convert_int8_model_to_inference_mode(converted())
    torch.save({key: value for key, value in model.state_dict().items() if key != "head.weight"}, path)
    assert torch.equal(pk.load_int8(FormatModel().eval(), path)(TOKENS), model(TOKENS))


def test_what_cannot_be_saved(path):
    class WithExtra(pk.Int8Linear):
        def get_extra_state(self):
            return {"calls": 1}

    for model, message in [
        (nn.Linear(4, 4), "convert_to_int8"),
        (pk.Int8Linear(4, 4, device="meta"), "meta device"),
        (WithExtra(4, 4), "_extra_state is a dict"),
    ]:
        with pytest.raises(ValueError, match=message):
            pk.save_int8(model, path)
    with pytest.raises(TypeError, match="got str"):
        pk.save_int8("model.safetensors", converted())
    with pytest.raises(FileNotFoundError):
        pk.load_int8(FormatModel(), path)


@pytest.mark.parametrize(
    "hold", [lambda t: t, lambda t: [1, (t,)], lambda t: {"a": t}, lambda t: types.SimpleNamespace(a=[t])]
)
def test_a_tensor_that_no_file_holds_is_not_left_on_meta(hold, path):
    pk.save_int8(saved := converted(), path)
    model = on_meta()
    model.norm.mask = hold(torch.ones(3, device="meta"))
    with pytest.raises(ValueError, match=r"norm\.mask would stay on the meta device.*Set it before"):
        pk.load_int8(model, path)
    model.norm.mask = hold(torch.ones(3))
    assert torch.equal(pk.load_int8(model, path)(TOKENS), saved(TOKENS))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_attributes_that_a_module_renews_may_be_on_meta(path):
    def build():
        return nn.Sequential(nn.Linear(8, 8), nn.utils.weight_norm(nn.Linear(8, 8)), nn.GRU(8, 8))

    model, x = build(), torch.randn(3, 8)
    pk.convert_to_int8(model)
    pk.save_int8(model, path)
    with torch.device("meta"):
        served = build()
    assert torch.equal(pk.load_int8(served, path)(x)[0], model(x)[0])


@pytest.mark.parametrize("form", ["float", "training", "inference"])
@pytest.mark.parametrize("save", [pk.save_int8, lambda model, path: torch.save(model.state_dict(), path)])
def test_the_file_and_not_the_source_says_which_weights_are_matrices(save, form, path):
    source = """
class Raw(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj, self.mix_weight = nn.Parameter(torch.randn(12, 12)), nn.Parameter(torch.randn(12, 12))
    def forward(self, x):
        return nn.functional.linear(x, self.proj) @ self.mix_weight
class Own(nn.Linear):
    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight.t())
"""
    (module := path.with_name("net.py")).write_text(source)
    models = []
    for filename in (str(module), "gone.py"):
        exec(compile(source, filename, "exec"), names := {"nn": nn, "torch": torch, "__name__": "net"})
        models.append(nn.Sequential(names["Raw"](), names["Own"](12, 12)))
    assert pk.convert_to_int8(models[0]).converted == ["0", "1"]
    save(pk.convert_int8_model_to_inference_mode(models[0]), path)
    if form != "float":  # Without the source, the conversion takes the other weight for the matrix.
        pk.convert_to_int8(models[1])
    if form == "inference":
        pk.convert_int8_model_to_inference_mode(models[1])
    assert torch.equal(pk.load_int8(models[1], path)(x := torch.randn(4, 12)), models[0](x))


@pytest.mark.parametrize("target", ["training", "inference", "assign", "load_int8"])
def test_plain_state_dicts(target, path):
    model = pk.convert_int8_model_to_inference_mode(converted())
    torch.save(model.state_dict(), path)
    fresh = FormatModel().eval()
    if target == "load_int8":
        with pytest.raises(ValueError, match=r"lacks positions.*real device"):
            pk.load_int8(on_meta(), path)
        pk.load_int8(fresh, path)
    else:
        pk.convert_to_int8(fresh)  # Its rotation differs from that of one stored layer.
        if target == "inference":
            pk.convert_int8_model_to_inference_mode(fresh)
        if target == "assign":
            fresh.to("meta").positions = model.positions
        state = torch.load(path, weights_only=True)
        fresh.load_state_dict(state, assign=target == "assign")
        assert state.keys() == model.state_dict().keys()
    assert torch.equal(fresh(TOKENS), model(TOKENS))


def test_a_meta_layer_takes_its_dtype_from_a_plain_state_dict(path):
    state = pk.convert_int8_model_to_inference_mode(pk.Int8Linear(4, 4, dtype=torch.float16)).state_dict()
    torch.save(state, path)
    assigned = pk.Int8Linear(4, 4, device="meta")
    assigned.load_state_dict(state, assign=True)
    for layer in (assigned, pk.load_int8(nn.Linear(4, 4, device="meta"), path)):
        assert layer.weight.dtype == layer.bias.dtype == torch.float16 and layer.weight.is_cpu


def test_float_weights_load_into_inference_layers_in_place():
    source, target = converted(), pk.convert_int8_model_to_inference_mode(converted())
    codes = target.conv.weight_int8
    target.load_state_dict(source.state_dict())
    assert torch.equal(target(TOKENS), source(TOKENS)) and target.conv.weight_int8 is codes
    with pytest.raises(RuntimeError, match=r"down\.weight has shape \(16, 21\)"):
        target.load_state_dict(FormatModel(21).state_dict())


def llm_int8_pair():
    model = nn.Sequential(nn.Linear(70, 64), nn.Linear(64, 9, bias=False), nn.Linear(9, 9))
    return pk.replace_linear(copy.deepcopy(model), llm_int8, ["0", "1"]).to("cpu").eval(), model


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
@pytest.mark.parametrize("way", ["load_state_dict", "torch.save", "safetensors"])
def test_linear8bitlt_state_loads(way, path):
    (theirs, _), (_, ours), x = llm_int8_pair(), llm_int8_pair(), torch.randn(8, 70).half().float()
    if way == "load_state_dict":
        pk.convert_to_int8(ours, exclude="2")
        ours.load_state_dict(theirs.state_dict())
    else:
        (torch.save if way == "torch.save" else safetensors.torch.save_file)(theirs.state_dict(), path)
        pk.load_int8(ours, path)
    assert torch.equal(ours[0].weight_int8[:, :70], theirs[0].weight) and type(ours[2]) is nn.Linear
    assert relative_error(ours[0](x), theirs[0](x)) < 1e-3 and relative_error(ours(x), theirs(x)) < 0.01


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("0.SCB"), "0.SCB is missing"),
        (lambda state: state["0.weight_format"].fill_(3), "tiled layout"),
    ],
)
def test_bad_linear8bitlt_state(change, message, path):
    theirs, ours = llm_int8_pair()
    state, before = theirs.state_dict(), ours[0].weight.clone()
    change(state)
    torch.save(state, path)
    with pytest.raises(ValueError, match=message):
        pk.load_int8(ours, path)
    pk.convert_to_int8(ours)
    with pytest.raises(RuntimeError, match=message):
        ours.load_state_dict(state, strict=False)
    assert torch.equal(ours[0].weight, before)


@pytest.mark.parametrize("absmax", [torch.tensor([2.0]), torch.tensor([1.0, 2.0, 4.0]).half()])
def test_switchback_state_loads(absmax):
    layer, codes = pk.Int8Linear(5, 3, bias=False), torch.randint(-127, 128, (3, 5), dtype=torch.int8)
    layer.load_state_dict({"W_int8": codes, "state_W": absmax})
    torch.testing.assert_close(layer.weight.clone(), codes * absmax.float()[:, None] / 127)


def test_a_module_that_checks_the_version_of_its_state_loads(path):
    class Versioned(nn.Sequential):  # As torchvision's MNASNet is.
        _version = 2

        def _load_from_state_dict(self, state, prefix, metadata, *args):
            if metadata.get("version") != 2:
                raise ValueError("unknown version")
            super()._load_from_state_dict(state, prefix, metadata, *args)

    model, fresh = (Versioned(nn.Linear(8, 8)) for _ in range(2))
    pk.convert_to_int8(model)
    pk.save_int8(pk.convert_int8_model_to_inference_mode(model), path)
    assert_same_state(pk.load_int8(fresh, path), model)


def test_a_model_built_in_inference_mode_loads(path):
    model = converted()
    pk.save_int8(model, path)
    with torch.inference_mode():
        assert torch.equal(pk.load_int8(FormatModel().eval(), path)(TOKENS), model(TOKENS))


@pytest.mark.parametrize("form", ["training", "inference", "meta inference"])
@pytest.mark.parametrize("exclude", ["conv", "cross", "shared"])
def test_a_layer_that_was_saved_in_float_runs_in_float(form, exclude, path):
    model, fresh = FormatModel().eval(), on_meta() if "meta" in form else FormatModel().eval()
    pk.convert_to_int8(model, exclude=exclude)
    pk.save_int8(model, path)
    pk.convert_to_int8(fresh)
    pk.load_int8(pk.convert_int8_model_to_inference_mode(fresh) if "inference" in form else fresh, path)
    assert torch.equal(fresh(TOKENS), model(TOKENS))
    assert type(fresh.get_submodule(exclude)) is type(model.get_submodule(exclude))


@pytest.mark.parametrize("options", [{"mode": "pretrain"}, {"mode": "pretrain", "optimizer": True}])
def test_a_model_that_is_about_to_train_takes_codes_into_its_parameters(options, path):
    served = pk.convert_int8_model_to_inference_mode(converted(), calibrate=lambda model: model(TOKENS))
    pk.save_checkpoint(path, model=served)
    model = converted()
    model.down.requires_grad_(False)
    weight, optimizer = model.conv.weight, torch.optim.SGD(model.parameters(), lr=1)
    pk.load_checkpoint(
        path, model=model, **options | ({"optimizer": optimizer} if options.get("optimizer") else {})
    )
    assert model.conv.weight is weight and torch.equal(weight, served.conv.weight)
    assert torch.equal(model.down.weight_int8, served.down.weight_int8)  # A frozen layer keeps the codes.
    model(TOKENS).square().sum().backward()
    optimizer.step()
    assert not torch.equal(weight, served.conv.weight)


def test_a_meta_layer_with_no_bias_takes_the_dtype_of_the_other_parameters(path):
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.RMSNorm(8))
    fresh = copy.deepcopy(model).to("meta")
    pk.convert_to_int8(model.bfloat16())
    torch.save(pk.convert_int8_model_to_inference_mode(model).state_dict(), path)
    assert pk.load_int8(fresh, path)[0].weight.dtype == torch.bfloat16


@pytest.mark.parametrize(("source", "target"), [(True, False), (True, True), (False, True)])
def test_assigning_gives_a_layer_with_no_bias_the_saved_dtype(source, target):
    saved, layer = (pk.Int8Linear(8, 8, False, *at) for at in [("cpu", torch.bfloat16), ("meta",)])
    for module in [saved] * source + [layer] * target:
        module.prepare_for_eval()
    layer.load_state_dict(saved.state_dict(), assign=True)
    x = torch.randn(4, 8, dtype=torch.bfloat16)
    assert torch.equal(layer(x), saved(x)) and pk.convert_to_float(layer).weight.dtype == torch.bfloat16


def test_the_home_directory_and_urls(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    model = converted()
    pk.save_int8(model, "~/model.safetensors")
    assert torch.equal(pk.load_int8(on_meta(), "~/model.safetensors")(TOKENS), model(TOKENS))
    with pytest.raises(ValueError, match="mounted disk"):
        pk.save_int8(model, "s3://bucket/model.safetensors")
    assert [entry.name for entry in tmp_path.iterdir()] == ["home"]


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.module."])
def test_a_training_scripts_file_of_a_wrapped_model(path, prefix):
    model = pk.convert_int8_model_to_inference_mode(converted())
    torch.save({"state_dict": {prefix + k: v for k, v in model.state_dict().items()}, "epoch": 3}, path)
    assert torch.equal(pk.load_int8(FormatModel().eval(), path)(TOKENS), model(TOKENS))


def test_a_wrapper_inside_the_model_leaves_no_trace(path):
    inner = pk.Int8Linear(8, 8)
    pk.save_int8(nn.Sequential(nn.DataParallel(inner)), path)
    assert list(opened(path)[1]["layers"]) == ["0"]
    fresh = pk.load_int8(nn.Sequential(nn.Linear(8, 8)), path)
    assert_same_state(fresh[0], pk.convert_int8_model_to_inference_mode(inner))


def test_a_sharded_hugging_face_folder(tmp_path):
    model = pk.convert_int8_model_to_inference_mode(converted())
    files = {key: f"model-{number}.safetensors" for number, key in enumerate(model.state_dict())}
    for key, value in model.state_dict().items():
        safetensors.torch.save_file({key: value.contiguous()}, tmp_path / files[key])
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert torch.equal(pk.load_int8(FormatModel().eval(), tmp_path)(TOKENS), model(TOKENS))


def test_a_value_too_large_for_the_models_dtype(path):
    model = converted()
    model.norm.running_var.fill_(1e5)
    pk.save_int8(model, path)
    with pytest.raises(ValueError, match=r"norm\.running_var holds 100000, which torch\.float16 cannot"):
        pk.load_int8(FormatModel().half(), path)


def test_a_model_that_changes_during_the_save_leaves_the_old_file(path, monkeypatch):
    model, save_file = converted(), safetensors.torch.save_file
    pk.save_int8(model, path)
    before = path.read_bytes()

    def racing(*args):
        model.norm.running_mean.add_(1)
        save_file(*args)

    monkeypatch.setattr(safetensors.torch, "save_file", racing)
    with pytest.raises(ValueError, match=r"does not read back.*norm\.running_mean"):
        pk.save_int8(model, path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]
