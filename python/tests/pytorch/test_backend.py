"""What `torch.compile(backend="tenfuse")` keeps of eager mode."""

import copy
import ctypes
import gc
import json
import subprocess
import sys
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import tenfuse
from tenfuse._torch import gpu


def compiled(function, dynamic=None, **options):
    options = {"fallback": False} | options
    return torch.compile(function, backend="tenfuse", dynamic=dynamic, options=options)


def with_gradients(function, inputs):
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    y = function(*inputs)
    sources = [x for x in inputs if x.requires_grad]
    weights = torch.arange(y.numel()).cos().view(y.shape).to(y.dtype)
    return y, torch.autograd.grad(y, sources, weights, materialize_grads=True)


def agree(function, *inputs, tolerance=1e-4):
    got, wanted = with_gradients(compiled(function), inputs), with_gradients(function, inputs)
    assert_close(got, wanted, rtol=tolerance, atol=tolerance)


def test_it_needs_no_import_and_tenfuse_does_not_import_torch():
    for program in [
        "import sys, tenfuse; assert 'torch' not in sys.modules",
        "import torch; assert torch.compile(torch.neg, backend='tenfuse')(torch.ones(1)) == -1",
    ]:
        subprocess.run([sys.executable, "-c", program], check=True)


HIDES_A_ROW = torch.arange(5)[:, None] * torch.arange(1, 8) % 3 > 0


@pytest.mark.parametrize(
    ("heads", "settings"),
    [
        (4, {}),
        (4, {"is_causal": True, "scale": 0.3}),
        (4, {"attn_mask": HIDES_A_ROW}),
        (4, {"attn_mask": torch.arange(35.0).view(1, 1, 5, 7).sin()}),
        (2, {"enable_gqa": True, "is_causal": True}),
        (1, {"enable_gqa": True}),
    ],
)
def test_attention(heads, settings):
    operands = torch.randn(2, 4, 5, 8), torch.randn(2, heads, 7, 8), torch.randn(2, heads, 7, 8)
    agree(lambda *x: F.scaled_dot_product_attention(*x, **settings), *operands)


@pytest.mark.parametrize(
    "drop",
    [
        lambda x: F.dropout(x, 0.25),
        lambda x: F.dropout1d(x[..., None], 0.25)[..., 0],
        lambda x: x * torch.empty_like(x).bernoulli_(0.75) / 0.75,
    ],
)
def test_dropout_follows_the_seed_and_its_gradient_the_mask(drop):
    call, x = compiled(drop), torch.ones(100, 100, requires_grad=True)
    torch.manual_seed(1)
    first, second = call(x), call(x)
    torch.manual_seed(1)
    assert torch.equal(call(x), first) and not torch.equal(first, second)
    assert_close(first.unique(), torch.tensor([0, 1 / 0.75]))
    assert abs((first == 0).float().mean() - 0.25) < 0.02
    assert_close(torch.autograd.grad(first.sum(), x)[0], first)


def test_attention_with_dropout_keeps_its_mean():
    operands = [torch.randn(1, 2, 6, 8).expand(2000, -1, -1, -1) for _ in range(3)]
    y = compiled(lambda *x: F.scaled_dot_product_attention(*x, dropout_p=0.2))(*operands)
    assert_close(y.mean(0), F.scaled_dot_product_attention(*operands)[0], rtol=0, atol=0.06)
    assert not torch.equal(y[0], y[1])


LAYOUTS = {
    "plain": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.transpose(0, 3),
    "gaps": lambda x: x[:, 1:, ::2],
    "expanded": lambda x: x[:1].expand(3, -1, -1, -1),
    "one row": lambda x: x[:, :, :1].contiguous(),
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(layout):
    def function(x):
        y = x.sin()
        return y, y.permute(2, 0, 1, 3) + 1, x.sum(1, keepdim=True).expand_as(x), y[..., 1:]

    x = LAYOUTS[layout](torch.randn(2, 3, 4, 5))
    for got, wanted in zip(compiled(function)(x), function(x), strict=True):
        assert_close(got, wanted)
        axes = zip(got.shape, got.stride(), wanted.stride(), strict=True)
        assert all(own == other for size, own, other in axes if size > 1 and x.numel())


def test_outputs_alias_as_in_eager_mode():
    def function(x):
        y = x + 1
        return y, y.t(), y[0], x.view(-1), y.clone(), x + 1

    outputs = [call(torch.zeros(2, 3)) for call in (compiled(function), function)]
    for each in outputs:
        for amount, output in enumerate(each):
            output += 2**amount
    assert_close(*outputs)


def test_updates_in_place():
    def function(x, y, rows):
        x[rows] += 1
        y[:, 1].mul_(x[:, 0])
        return x.add_(y).relu_()

    inputs = torch.randn(4, 3), torch.randn(4, 3), torch.tensor([2, 0])
    own = copy.deepcopy(inputs)
    result = compiled(function)(*own)
    assert_close((result, own), (function(*inputs), inputs))
    assert result.data_ptr() == own[0].data_ptr()


@pytest.mark.parametrize("shape", [(2, 3), (2, 1)])
def test_a_result_can_be_changed_in_place_and_differentiated(shape):
    call = compiled(lambda x: x.t() * 2)
    agree(lambda x: x.t() * 2, torch.randn(shape))
    x = torch.ones(shape, requires_grad=True)
    call(x).mul_(3).sum().backward()
    assert_close(x.grad, torch.full(shape, 6.0))


def test_tensors_pass_without_copies(monkeypatch):
    from tenfuse._torch import region

    lent, original = [], region.lend
    monkeypatch.setattr(region, "lend", lambda *x: lent.append(original(*x)) or lent[-1])
    inputs = torch.randn(3, 4).t(), torch.randn(4, 3).bfloat16()
    compiled(torch.mul)(*inputs)
    assert [ctypes.addressof(x[3]) for x in lent] == [x.data_ptr() for x in inputs]
    assert inputs[1].resize_(1000).numel() == 1000


def test_lazy_negations_and_conjugates_are_resolved():
    z = torch.randn(3, dtype=torch.complex64)
    for x in (z.conj(), z.conj().imag):
        assert_close(compiled(lambda x: x * 2)(x), x * 2)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.as_strided((2,), (1,), 5) + 1,
        lambda x: x[1:].as_strided((12,), (1,)) + 1,
        lambda x: torch.as_strided_scatter(x, x[:2] * 0, (2,), (1,), 5),
        lambda x: torch.slice_scatter(x, x[:2] * 0, 0, 0, 2).as_strided((3,), (1,)),
    ],
)
def test_strides_into_an_input_s_storage(function):
    call, whole = compiled(function, fallback=True), torch.arange(48.0)
    for x in (whole[4:12], whole[2:10], whole[4:20:2]):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert_close(call(x), function(x))


def test_the_default_device_does_not_matter():
    def function(x, count):
        return x + count, F.dropout(x), torch.empty_strided((2,), (3,), device="cpu").fill_(1)

    x = torch.ones(4, 4)[:, ::2]
    with torch.device("meta"):
        total, dropped, spread = compiled(function, dynamic=True)(x, -2)
    assert_close((total, spread), (x - 2, torch.ones(2)))
    assert set(dropped.flatten().tolist()) <= {0, 2}


def test_integers_of_either_sign_divide_as_in_python():
    call = compiled(lambda x, n, m: x + n % m * 100 + n // m, dynamic=True)
    for n, m in [(7, 2), (7, -2), (-7, -3), (-7, 3), (6, -3)]:
        assert call(torch.zeros(()), n, m) == n % m * 100 + n // m


def test_autocast():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 3))
    with torch.autocast("cpu", torch.bfloat16):
        agree(model, torch.randn(4, 8), tolerance=3e-2)


def test_one_compilation_serves_sizes_and_numbers_that_change():
    def function(x, count, scale):
        return (x[:, : x.shape[1] // 2] * scale).repeat(count, 1).flatten(), x.shape[0] * 2

    call = compiled(function, dynamic=True)
    call(torch.randn(3, 8), 2, 0.5)
    with torch.compiler.set_stance("fail_on_recompile"):
        inputs = torch.randn(5, 11), 4, -1.5
        assert_close(call(*inputs), function(*inputs))


def test_control_flow_and_sizes_from_data():
    def function(x):
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        start = torch.tensor(0), y
        _, y = torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * 2), start)
        return y[y > 1].exp()

    call = torch.compile(function, backend="tenfuse", fullgraph=True, options={"fallback": False})
    for x in (torch.arange(5.0), -torch.arange(5.0)):
        assert_close(call(x), function(x))


def test_weights_are_read_afresh_unless_they_are_frozen():
    models, x = [nn.Linear(3, 2).eval() for _ in range(2)], torch.randn(4, 3)
    with torch.no_grad():
        for freeze in (True, False):
            calls = [compiled(model, freeze=freeze) for model in models]
            for _ in range(2):
                assert_close([call(x) for call in calls], [model(x) for model in models])
        models[0].weight.data.mul_(2)
        assert_close(calls[0](x), models[0](x))


def test_a_frozen_weight_that_pytorch_sees_change_is_read_afresh():
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    call = compiled(model, freeze=True)
    with torch.no_grad():
        for _ in range(3):
            assert_close(call(x), model(x))
            model.bias += 1


def test_an_instance_is_not_taken_for_one_that_had_its_memory():
    flat, x, kept = torch.empty(64, 64), torch.randn(2, 64), []
    with torch.no_grad():
        for turn in range(12):
            model = nn.Linear(64, 64, bias=False)
            if turn < 4:
                model.weight.data = flat.normal_()
            assert_close(compiled(model, freeze=True)(x), model(x))
            if turn >= 4:
                kept.append(model.share_memory())


@pytest.mark.parametrize(
    "move",
    [
        lambda w: w.share_memory_().data.neg_(),
        lambda w: setattr(w, "data", -w),
        lambda w: w.set_(-w),
        lambda w: w.untyped_storage().resize_(w.nbytes * 2) and w.data.neg_(),
    ],
)
def test_a_frozen_weight_is_followed_when_it_moves(move):
    model, x = nn.Linear(64, 64), torch.randn(2, 64)
    call = compiled(model, freeze=True)
    with torch.no_grad():
        call(x)
        move(model.weight)
        assert_close(call(x), model(x))
        model.bias.untyped_storage().resize_(8)
        with pytest.raises(tenfuse.InputError, match="has been freed"):
            call(x)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_changes_that_pytorch_does_not_count_thaw_too(mode):
    def build():
        return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval()

    with mode():
        model, x = build(), torch.randn(8, 3) + 5
        model.register_buffer("cache", torch.zeros(9999))
        call = compiled(lambda x: model(x) + model.cache[-3:].exp(), freeze=True)
        for change in (
            lambda: None,
            lambda: model.train()(x),
            lambda: model[0].load_state_dict(build()[0].state_dict()),
            lambda: model.cache[-1].add_(1),
        ):
            change()
            model.eval()
            assert_close(call(x), model(x) + model.cache[-3:].exp())


def test_frozen_weights_are_not_kept_alive_and_buffers_still_change():
    def run():
        model, x = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)), torch.randn(4, 3)
        twin, call = copy.deepcopy(model), compiled(model, freeze=True)
        with torch.no_grad():
            assert_close([call(x), call(x)], [twin(x), twin(x)])
        assert_close(model.state_dict(), twin.state_dict())
        return weakref.ref(model[0].weight.untyped_storage())

    run()  # Dynamo itself keeps what it first traced.
    storage = run()
    gc.collect()
    assert storage() is None


def test_an_operator_that_is_lacking_runs_in_pytorch():
    def function(x):
        return torch.linalg.matrix_exp(torch.linalg.matrix_exp(x.tanh()).t() / 9).sum(0)

    x = torch.randn(3, 3)
    with pytest.warns(UserWarning) as caught:
        got = compiled(function, fallback=True)(x)
    assert_close(got, function(x))
    assert len([x for x in caught if "aten.linalg_matrix_exp" in str(x.message)]) == 1
    with pytest.raises(Exception, match=r"aten\.linalg_matrix_exp .*the fallback is off"):
        compiled(function)(x)


def test_gradients_and_complex_numbers_pass_through_a_fallback():
    def function(x, w):
        y = F.conv2d(x, w).relu() / 9
        return torch.fft.rfft(y).sin().abs().sum(-1).view(2, -1) * y.mean()

    inputs = torch.randn(2, 3, 6, 6), torch.randn(4, 3, 3, 3)
    with pytest.warns(UserWarning, match="aten.(sin|cos) to PyTorch"):
        got = with_gradients(compiled(function, fallback=True), inputs)
    assert_close(got, with_gradients(function, inputs), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("options", [{"frozen": True}, {"freeze": "yes"}])
def test_a_wrong_option_is_refused(options):
    with pytest.raises(Exception, match="tenfuse's options are"):
        compiled(torch.neg, **options)(torch.ones(1))


def test_tuning_is_for_the_sizes_of_the_first_call(tmp_path, monkeypatch):
    monkeypatch.setenv("TENFUSE_CACHE", str(tmp_path))
    a, b = torch.randn(37, 8), torch.randn(8, 24)
    assert_close(compiled(torch.mm, dynamic=True, tune=True)(a, b), a @ b)
    [machine] = json.loads((tmp_path / "tuning.json").read_text())
    assert {size for _, size in machine["choices"][0]["sizes"]} == {37, 8, 24}


def test_an_index_out_of_range_is_an_error():
    with pytest.raises(tenfuse.InputError, match="index 5 is out of range"):
        compiled(F.embedding)(torch.tensor([5]), torch.ones(3, 2))


def test_the_work_runs_on_pytorch_s_threads():
    program = """if True:
        import pathlib, torch
        torch.set_num_threads(2)
        call, x = torch.compile(lambda x: x @ x, backend="tenfuse"), torch.randn(512, 512)
        for _ in range(100):
            y = call(x)
        torch.testing.assert_close(y, x @ x, rtol=1e-3, atol=1e-3)
        with torch.no_grad():
            layer = torch.nn.Linear(512, 512)
            torch.compile(layer, backend="tenfuse", options={"freeze": True})(x)
        names = [x.read_text() for x in pathlib.Path("/proc/self/task").glob("*/comm")]
        assert not [x for x in names if x.startswith("tenfuse-")], "a module started workers"
    """
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("layer", [nn.TransformerEncoderLayer, nn.TransformerDecoderLayer])
def test_pytorch_s_own_transformer_layers(layer):
    model, x = layer(16, 2, 32, batch_first=True).eval(), torch.randn(2, 5, 16)
    inputs = [x] if layer is nn.TransformerEncoderLayer else [x, x.flip(0)]
    with torch.no_grad():
        assert_close(tree_leaves(compiled(model)(*inputs)), [model(*inputs)], rtol=1e-4, atol=1e-4)


def test_a_call_on_a_gpu_refuses_capture_and_may_take_pytorchs_spare_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(tenfuse.UnsupportedError, match="captured"):
        gpu.stream_on("cuda:0")

    spare = [1]
    monkeypatch.setattr(torch.cuda, "empty_cache", spare.clear)

    def allocate():
        if spare:
            raise tenfuse.OutOfMemoryError("the device is full")
        return "memory"

    assert gpu.with_room(allocate) == "memory"
