"""Programs from `torch.export`, as they are saved by default and after decomposition."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import tenfuse


class Wrapped(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def opened(program):
    archive = io.BytesIO()
    torch.export.save(program, archive)
    return tenfuse.load(archive.getvalue())


def run(graph, **inputs):
    outputs = tenfuse.compile(graph, "cpu").run(inputs)
    return {
        name: torch.from_numpy(x.astype("f4") if "bf" in x.dtype.name else x)
        for name, x in outputs.items()
    }


def through_views(x):
    y = x * 2
    row, flat, apart = y[1], y.view(-1), y.t().reshape(-1)
    y[:, 1:3] = x[:, :2]
    y.t()[0] += 1
    flat[::5].zero_()
    y.diagonal().neg_()
    y.contiguous()[:].unsqueeze_(0).add_(3)
    y.t().contiguous().mul_(100)
    y.to(torch.float64).mul_(100)
    y[y > 4] = -1
    y.split(2, 1)[1].clamp_(max=3)
    return y, row, flat, apart


def regions(x):
    with torch.no_grad():
        y = x.exp()
        with torch.autocast("cpu", torch.bfloat16):
            z = F.linear(x, y.round() / 8)
    return y, z.to(torch.float32)


def control(x):
    y = torch.cond(x.sum() > 0, lambda x: x[:1] + 1, lambda x: x - 1, (x,))
    start = torch.tensor(0), x.clone()
    return y, torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x * 2), start)[1]


def from_data(x):
    count = (x > 0).sum().item()
    return x.new_ones(count), x[x > 0], x.nonzero(), x / x.shape[0] ** 0.5


def promotion(x):
    whole, half = (x * 9).to(torch.int8), x.half()
    mixed = whole + 300.5, whole / 2, whole // -2, whole * x.sum(), half * x.double().sum()
    return *mixed, whole > 0.5, (x > 0) + (x > 1), whole.sum(0), half.sum(0, dtype=torch.float32)


def rotated(x):
    turn = torch.polar(torch.ones_like(x[:, :2]), x[:, 2:])
    z = torch.view_as_complex(x.view(-1, 2, 2)) * turn[:1].conj() + 1
    return torch.view_as_real(z / turn).flatten(1), z.abs(), z.imag


def sliced(x):
    return x[1:, None, -2], x[[1, 0]], x[:, torch.tensor([[0], [3]])], *x.chunk(3, 1), x.flip(0)


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize(
    "function", [through_views, regions, control, from_data, promotion, rotated, sliced]
)
def test_functions(function, decomposed):
    shapes = [{0: Dim.DYNAMIC}]
    program = torch.export.export(Wrapped(function), (torch.randn(3, 4),), dynamic_shapes=shapes)
    graph = opened(program.run_decompositions() if decomposed else program)
    for x in (torch.randn(3, 4).abs(), torch.randn(6, 4) - 1):
        tolerance = 2e-2 if function is regions else 2e-3
        got = list(run(graph, x=x).values())
        assert_close(got, list(function(x)), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True, proj_size=3), (2, 5, 4)),
        (nn.GRU(4, 6, bias=False), (5, 2, 4)),
        (nn.RNN(4, 6, nonlinearity="relu"), (5, 2, 4)),
        (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (2, 5, 8)),
        (nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), (2, 4, 3, 3)),
        (nn.Conv1d(4, 2, 4, padding="same", padding_mode="reflect"), (4, 9)),
        (nn.Upsample(scale_factor=1.5, mode="bicubic"), (1, 2, 5, 4)),
        (nn.InstanceNorm1d(4, affine=True, track_running_stats=True), (2, 4, 5)),
        (nn.RMSNorm(4), (3, 4)),
    ],
)
def test_layers(layer, shape):
    model, x = Wrapped(layer).eval(), torch.randn(shape)
    got = run(tenfuse.from_torch(model, x), x=x)
    assert_close(list(got.values()), tree_leaves(model(x)), rtol=1e-4, atol=1e-4)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        self.total += x.sum(0)
        return {"y": self.norm(x) + self.total}


@pytest.mark.parametrize("decomposed", [False, True])
def test_buffers_that_change_can_be_carried(decomposed):
    model = Counting()
    program = torch.export.export(copy.deepcopy(model), (torch.randn(3, 4),))
    module = tenfuse.compile(opened(program.run_decompositions() if decomposed else program), "cpu")
    state = module.carry({f"updated.{name}": name for name, _ in model.named_buffers()})
    for x in torch.randn(3, 3, 4):
        assert_close(torch.from_numpy(state.run({"x": x})["y"]), model(x)["y"])
    for name, buffer in model.named_buffers():
        assert_close(torch.from_numpy(state.get(name)), buffer)


def test_the_range_of_a_size_is_kept():
    shapes = [{0: Dim("rows", min=3, max=8)}]
    graph = tenfuse.from_torch(Wrapped(torch.neg), torch.ones(4), shapes)
    for rows in (2, 9):
        with pytest.raises(tenfuse.InputError, match="outside the range"):
            run(graph, x=torch.ones(rows))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.head = nn.Embedding(9, 4), nn.BatchNorm1d(4), nn.Linear(4, 9)
        self.head.weight = self.table.weight
        self.turned = nn.Parameter(torch.randn(4, 4).t())
        self.fixed = nn.Parameter(torch.randn(4), requires_grad=False)
        self.register_buffer("shift", torch.randn(4))

    def forward(self, ids):
        x = self.norm(self.table(ids) @ self.turned) * self.fixed + self.shift
        return {"loss": F.cross_entropy(self.head(x), ids)}


@pytest.mark.parametrize("training", [False, True])
def test_a_trained_graph_s_weights_load_back(training):
    model, ids = Tied().train(training), torch.arange(7)
    twin = copy.deepcopy(model).train()
    trainer = tenfuse.Trainer(tenfuse.from_torch(model, ids), tenfuse.optim.SGD(lr=0.1), "loss")
    optimiser = torch.optim.SGD(twin.parameters(), lr=0.1)
    for _ in range(3):
        trainer.step({"ids": ids})
        optimiser.zero_grad()
        twin(ids)["loss"].backward()
        optimiser.step()
    weights = {name: torch.from_numpy(x) for name, x in trainer.weights().items()}
    assert not model.load_state_dict(weights, strict=False).unexpected_keys
    assert not {"fixed", "shift"} & set(weights)
    assert_close(model.eval()(ids), twin.eval()(ids), rtol=1e-4, atol=1e-4)


def test_profiles_name_modules():
    model = nn.ModuleDict({"block": nn.Sequential(nn.Linear(4, 4))})
    model.forward = lambda x: model["block"](x)
    module = tenfuse.compile(tenfuse.from_torch(model, torch.ones(2, 4)), "cpu")
    assert "/block/0/linear" in module.profile({"x": torch.ones(2, 4)}).to_json()


def test_other_files_and_unknown_operators_say_what_to_do(tmp_path):
    path, model = tmp_path / "model.pt2", nn.Linear(2, 2)
    torch.save(model.state_dict(), path)
    with pytest.raises(tenfuse.ModelError, match=r"torch\.save.*torch\.export\.save"):
        tenfuse.load(path)
    torch.jit.script(model).save(path)
    with pytest.raises(tenfuse.ModelError, match=r"TorchScript.*torch\.export\.save"):
        tenfuse.load(path)
    with pytest.raises(tenfuse.UnsupportedError, match=r"erfinv.*1 more.*i0.*decompositions"):
        tenfuse.from_torch(Wrapped(lambda x: x.erfinv().i0().erfinv()), torch.ones(2))
