"""What a file assumes of its sizes, its memory and its gradients."""

import copy
import io
import itertools

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F
from torch.testing import assert_close

import tenfuse


class Holding(nn.Module):
    def __init__(self, function, **tensors):
        super().__init__()
        self.function = function
        for name, x in tensors.items():
            is_parameter = isinstance(x, nn.Parameter)
            (self.register_parameter if is_parameter else self.register_buffer)(name, x)

    def forward(self, x):
        return self.function(self, x)


def compiled(program):
    archive = io.BytesIO()
    torch.export.save(program, archive)
    return tenfuse.compile(archive.getvalue(), "cpu")


def follows_pytorch(program, calls):
    """Each call gives what the program's own module gives, or both refuse it. Some do each."""
    module, own, refusals = compiled(program), program.module(), set()
    for given in calls:
        try:
            wanted = own(*given.values())
        except AssertionError:
            wanted = None
            with pytest.raises(tenfuse.InputError, match=r"exported|a multiple of"):
                module.run(given)
        else:
            assert_close(torch.from_numpy(module.run(given)["output"]), wanted)
        refusals.add(wanted is None)
    assert refusals == {False, True}


GUARDS = {
    "remainder": lambda m, n: m % 2 == 0,
    "unequal": lambda m, n: m != n,
    "less": lambda m, n: n < m,
    "either": lambda m, n: (m % 3 == 0) | (n > m),
    "both": lambda m, n: torch.sym_not((m > n) & (n % 3 == 0)),
    "extremes": lambda m, n: torch.sym_min(m // 2, n) > torch.sym_max(m - n, 1),
    "padding": lambda m, n: (4 - m // 2 % 4) % 4 > 0,
    "negative divisor": lambda m, n: m % (n - 9) == -4,
    "product": lambda m, n: m * m - 2 * n > 20,
    "exact float": lambda m, n: int(m * 1.5) > n + 2,
    "rounded float": lambda m, n: m * 0.7 / n > 1.04,
}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", GUARDS)
def test_a_branch_on_sizes_is_guarded(name, strict):
    model = Holding(lambda _, x: x + 1 if GUARDS[name](*x.shape) else x - 1)
    shapes = [{0: Dim.AUTO, 1: Dim.AUTO}]
    program = torch.export.export(model, (torch.ones(6, 4),), dynamic_shapes=shapes, strict=strict)
    sizes = itertools.product(range(9), range(1, 9))
    follows_pytorch(program, ({"x": torch.ones(size)} for size in sizes))


class Nested(nn.Module):
    def forward(self, X, d, *rest, n, **more):  # noqa: N803
        sizes = len(X), d["a"].shape[0], d[3][0].shape[0], rest[0].shape[0], more["Z"].shape[0], n
        assert all(size % 2 == 1 for size in sizes)
        return X + d["a"].sum()


def test_inputs_have_the_names_of_the_arguments_and_their_guards():
    a, b, c, d, e = (torch.ones(size) for size in (3, 5, 7, 9, 11))
    args, kwargs = (a, {"a": b, 3: [c]}, d), {"Z": e, "n": 3}
    shapes = torch.export.ShapesCollection()
    for x in (b, c, d, e):
        shapes[x] = {0: Dim.AUTO}
    module = compiled(torch.export.export(Nested(), args, kwargs, dynamic_shapes=shapes))
    given = {"X": a, "d.a": b, "d.3.0": c, "rest_0": d, "Z": e}
    assert module.run(given | {"d.a": c})["output"].tolist() == [8] * 3
    for name in list(given)[1:]:
        with pytest.raises(tenfuse.InputError, match=r"exported only for .*% 2"):
            module.run(given | {name: torch.ones(4)})


def test_a_guard_that_cannot_be_read_is_an_error():
    program = torch.export.export(Holding(lambda _, x: -x), (torch.ones(2),))
    for guard in ["L['x'].size()[0] ^ 1", "open(1)", "L['y'] == 1", "1 < 2 < 3", "(" * 9999]:
        program._guards_code = [guard]
        with pytest.raises(tenfuse.UnsupportedError, match="cannot check"):
            compiled(program)


class Joined(nn.Module):
    def forward(self, x, y):
        return torch.cat([x, y]) + x.sum()


@pytest.mark.parametrize(("factor", "offset"), [(2, 0), (1, 1), (3, 2)])
def test_a_derived_size_has_its_form_and_its_range(factor, offset):
    root = Dim("d", min=3, max=5)
    shapes = [{0: root * factor + offset}, {0: root * 4}]
    example = torch.ones(4 * factor + offset), torch.ones(16)
    module = compiled(torch.export.export(Joined(), example, dynamic_shapes=shapes))
    for first, second in itertools.product(range(22), range(8, 28, 4)):
        given = {"x": torch.ones(first), "y": torch.ones(second)}
        if first == second // 4 * factor + offset and 12 <= second <= 20:
            assert_close(torch.from_numpy(module.run(given)["output"]), Joined()(**given))
        else:
            with pytest.raises(tenfuse.InputError):
                module.run(given)


def test_an_update_of_buffers_that_overlap_is_refused():
    def exported(a, b):
        model = Holding(lambda own, x: own.a.add_(x) + own.b, a=a, b=b)
        return torch.export.export(model, (torch.ones(3),))

    both = torch.zeros(2, 3)
    assert compiled(exported(*both)).run({"x": torch.ones(3)})["output"].tolist() == [1] * 3
    with pytest.raises(tenfuse.UnsupportedError, match="'a', which shares memory"):
        compiled(exported(both[1], both))


@pytest.mark.parametrize("name", ["floor_divide_", "remainder_", "fmod_", "clamp_max_"])
def test_an_update_in_place_computes_in_the_wider_type(name):
    model = Holding(lambda own, x: getattr(x.clone(), name)(own.y), y=torch.tensor([2**32 + 1]))
    x = torch.tensor([7], dtype=torch.int32)
    got = compiled(torch.export.export(model, (x,))).run({"x": x})["output"]
    assert_close(torch.from_numpy(got), model(x))


def step(model, x):
    trainer = tenfuse.Trainer(tenfuse.from_torch(model, x), tenfuse.optim.SGD(lr=0.1), "output")
    trainer.step({"x": x})
    return {name: torch.from_numpy(x) for name, x in trainer.weights().items()}


@pytest.mark.parametrize("kind", [lambda x: x, lambda x: nn.Parameter(x, requires_grad=False)])
def test_a_fixed_tensor_is_not_tied_to_a_weight_whose_memory_it_shares(kind):
    w = nn.Parameter(torch.ones(3))
    model = Holding(lambda own, x: (own.w * x + own.a * x * 5).sum(), a=kind(w.detach()), w=w)
    assert_close(step(model, torch.ones(3)), {"w": torch.full((3,), 0.9)})


@pytest.mark.parametrize(
    "update",
    [
        lambda h, w: h.clamp_(max=-1.5),
        lambda h, w: h[1:].mul_(w[1:] * 3),
        lambda h, w: h.copy_(w.exp()),
    ],
)
def test_the_gradient_passes_through_an_update_under_no_grad(update):
    def function(own, x):
        h = x * own.w
        with torch.no_grad():
            update(h, own.w)
        return h.square().sum()

    model, x = Holding(function, w=nn.Parameter(torch.ones(3))), torch.tensor([-2.0, -1, 3])
    twin = copy.deepcopy(model)
    twin(x).backward()
    assert_close(step(model, x)["w"], 1 - 0.1 * twin.w.grad)


def test_a_trainer_drops_whole_channels():
    def function(own, x):
        return F.dropout2d(x * own.w, 0.5, False).relu_().sum()

    x = torch.ones(1, 64, 2, 2)
    model = Holding(function, w=nn.Parameter(x.clone()))
    assert tenfuse.compile(tenfuse.from_torch(model, x), "cpu").run({"x": x})["output"] == 256
    channels = step(model, x)["w"].view(64, 4).unique(dim=0)
    assert_close(channels, torch.tensor([[0.8] * 4, [1] * 4]))


def test_what_is_no_model_yet_says_what_to_do(tmp_path):
    model, path = nn.Linear(2, 2), tmp_path / "model.pth"
    for source in (model, torch.export.export(model, (torch.ones(2),))):
        with pytest.raises(tenfuse.InputError, match="from_torch"):
            tenfuse.load(source)
    torch.save(model.state_dict(), path, _use_new_zipfile_serialization=False)
    with pytest.raises(tenfuse.ModelError, match=r"torch\.export\.save"):
        tenfuse.load(path)
    with pytest.raises(tenfuse.ModelError, match="meta device"):
        tenfuse.from_torch(model.to("meta"), torch.ones(2, device="meta"))
