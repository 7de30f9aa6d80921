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


def same_memory(x):
    y = x * 2
    F.dropout(y, 0.5, training=False)[0].zero_()
    F.dropout1d(y, 0.5, training=False).add_(1)
    torch.atleast_3d(x, y)[1][1].neg_()
    torch.broadcast_tensors(x, y)[1][:, 0] += 2
    torch.einsum("ij->ji", y)[1] *= 3
    torch.einsum("ij->j", y).zero_()
    y.sum_to_size(y.shape).sub_(1)
    y.hsplit(2)[1].mul_(2)
    y.to(y.dtype).flatten()[1:].add_(1)
    y[:, :2].flatten().zero_()
    y.to(y.dtype, copy=True).zero_()
    y.t().reshape(2, 2, -1)[0].mul_(2)
    return (y,)


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize(
    "function",
    [through_views, same_memory, regions, control, from_data, promotion, rotated, sliced],
)
def test_functions(function, decomposed):
    shapes = [{0: Dim.DYNAMIC}]
    program = torch.export.export(Wrapped(function), (torch.randn(3, 4),), dynamic_shapes=shapes)
    graph = opened(program.run_decompositions() if decomposed else program)
    for x in (torch.randn(3, 4).abs(), torch.randn(6, 4) - 1):
        tolerance = 2e-2 if function is regions else 2e-3
        got = list(run(graph, x=x).values())
        assert_close(got, list(function(x)), rtol=tolerance, atol=tolerance)


def spectra(x):
    fft, window = torch.fft, torch.hann_window(3)
    yield from (fft.fft(x, 5), fft.ifft2(x, norm="ortho"), fft.rfftn(x), fft.ihfft(x))
    yield from (fft.irfft(fft.rfft(x)), fft.hfft(fft.fft(x), norm="forward"), fft.irfft2(x, (3, 5)))
    yield from (fft.fftshift(x), fft.ifftshift(x, 0), fft.fftfreq(5, 0.5), fft.rfftfreq(4))
    yield torch.stft(x, 4, 1, 3, window, normalized=True, return_complex=True)
    low, mixed = fft.rfft(x)[..., :2], torch.zeros(x.shape[0], 3, dtype=torch.complex64)
    mixed[:, :2] = torch.einsum("bi,io->bo", low, low[:2]) @ low[2:4]
    yield from (fft.irfft(mixed), mixed.select(-1, 1).unsqueeze(-1))
    yield from (torch.hamming_window(5, False), torch.blackman_window(4))


def rearranged(x):
    row = x[0]
    yield from (torch.hstack([x, x]), torch.vstack([x, row]), torch.dstack([row, row]))
    yield from (torch.column_stack([x[:, 0], x]), torch.cartesian_prod(row, row[:2]))
    yield from (x.fliplr(), x.rot90(3), x.msort(), x.take_along_dim(x[:1].argsort(), 1))
    yield from (row.diag(-1), x.diag(1), x.diag_embed(1, 2, 0), x.clone().fill_diagonal_(2))
    yield from (F.channel_shuffle(x[..., None], 2), torch.triu_indices(3, 4, 1))
    yield nn.utils.rnn.pad_sequence([row, row[:2]], padding_side="left")


def products(x):
    y, cube = x.flip(0), x[0].expand(3, 4, 4)
    yield from (torch.tensordot(x, cube, ([1], [2])), x.inner(y), x.kron(x[0]), x.trace())
    yield from (x[:, :3].cross(y[:, 1:], 1), torch.linalg.vecdot(x, y), F.bilinear(x, y, cube))
    yield from (F.cosine_similarity(x, y), F.pairwise_distance(x, y, 3), x.dist(y, 1))
    yield from (torch.linalg.norm(x), torch.linalg.norm(x, 1, 0), torch._weight_norm(x, x[:1], 1))


def elementwise(x):
    holes = x.log()
    yield from (x.logit(0.1), x.sinc(), x.deg2rad(), x.relu().xlogy(x.relu()), x.isclose(x.abs()))
    yield from (x.logaddexp(x * 200), x.logaddexp2(x[0]), holes.nansum(0), holes.nanmean())
    yield from (*x.aminmax(dim=1), x.sum_to_size(4), F.rrelu(x), x.copysign(x[0] * 0))


def losses(x):
    y, signs = x.flip(1), x.flip(0).sign()
    yield from (F.smooth_l1_loss(x, y, beta=0.5), F.huber_loss(x, y, "none", 0.5))
    yield from (F.kl_div(x, y.relu(), reduction="sum"), F.poisson_nll_loss(x, y.exp(), full=True))
    yield from (F.soft_margin_loss(x, signs), F.hinge_embedding_loss(x, signs))
    yield from (F.margin_ranking_loss(x, y, signs), F.cosine_embedding_loss(x, y, signs[:, 0]))
    yield F.triplet_margin_loss(x, y, signs, swap=True)


# PyTorch fixes the number of rows for some operators, so those run on the 6 that were traced.
@pytest.mark.parametrize(
    ("results", "rows"),
    [(spectra, 7), (rearranged, 6), (products, 6), (elementwise, 7), (losses, 7)],
)
def test_composite_operators(results, rows):
    model = Wrapped(
        lambda x: [torch.view_as_real(y + 0) if y.is_complex() else y for y in results(x)]
    )
    graph = tenfuse.from_torch(model, torch.randn(6, 4), [{0: Dim.AUTO}])
    x = torch.randn(rows, 4)
    assert_close(list(run(graph, x=x).values()), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layer", [nn.Dropout1d, nn.AlphaDropout, nn.FeatureAlphaDropout])
def test_other_dropouts_in_training_mode(layer):
    model, x = Wrapped(layer(0.25)), torch.ones(64, 64, 2)
    got, wanted = run(tenfuse.from_torch(model, x), x=x)["output"], model(x)
    assert_close(got.unique(), wanted.unique())
    assert_close(got.mean(), wanted.mean(), rtol=0, atol=0.08)
    assert torch.equal(*got.unbind(2)) == torch.equal(*wanted.unbind(2))


def test_a_trainer_drops_once_before_an_update_in_place():
    class Model(nn.Linear):
        def forward(self, x):
            y = F.dropout(x * self.bias, 0.5, training=False)
            y[0] = 0
            return y.max()

    model, x = Model(1, 1), torch.ones(99)
    nn.init.ones_(model.bias)
    trainer = tenfuse.Trainer(tenfuse.from_torch(model, x), tenfuse.optim.SGD(lr=0.1), "output")
    assert trainer.step({"x": x})["output"] == 2


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True, proj_size=3), (2, 5, 4)),
        (nn.GRU(4, 6, bias=False), (5, 2, 4)),
        (nn.RNN(4, 6, nonlinearity="relu"), (5, 2, 4)),
        (nn.LSTMCell(4, 6), (2, 4)),
        (nn.GRUCell(4, 6), (2, 4)),
        (nn.RNNCell(4, 6, bias=False), (4,)),
        (nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 2, 3)), (4, 9)),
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
