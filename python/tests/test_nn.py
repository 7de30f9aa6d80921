"""Modules: names, state, and layers."""

import copy
import functools
import json
import pickle
import runpy
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from traced import assert_close, evaluate, normal

import tenfuse
from tenfuse import Spec, Var, nn, ops

TOKENS, ROWS = Spec(("n",), "int64"), Spec(("n", 4))


class Model(nn.Module):
    shift: nn.Parameter
    scratch: nn.Parameter

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(6, 4)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.GELU()) for _ in range(2))
        self.head = nn.Linear(4, 6, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", np.ones(4, np.float32))
        self.register_buffer("scratch", np.ones(4, np.int64), persistent=False)

    def forward(self, ids: Var) -> Any:
        x = self.embed(ids)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x + ops.cast(self.scratch, x.dtype) * self.shift)


BLOCKS = [f"blocks.{at}.0.{name}" for at in range(2) for name in ("weight", "bias")]


def weights(function: Any, spec: Spec = ROWS) -> set[str]:
    graph = tenfuse.trace(function, x=spec)
    assert {port.name for port in graph.weights} == set(graph.parameters)
    return set(graph.parameters)


def test_names() -> None:
    model = Model()
    assert list(dict(model.named_parameters())) == ["embed.weight", *BLOCKS]
    assert list(model.state_dict()) == ["embed.weight", *BLOCKS, "head.weight", "shift"]
    assert weights(model, TOKENS) == {"embed.weight", *BLOCKS, "shift", "scratch"}
    assert tenfuse.trace(model, ids=TOKENS).parameters["embed.weight"] is model.head.weight


def test_a_module_that_is_only_referred_to_still_names_its_parts() -> None:
    model = Model()

    def helper(x: Var) -> Any:
        return model.blocks[1](x)

    class Task:
        def __init__(self) -> None:
            self.net = model

        def loss(self, x: Var) -> Any:
            return self.net.blocks[1](x)

    partial = functools.partial(lambda x, net: net.blocks[1](x), net=model)
    for function in (helper, lambda x: helper(x), Task().loss, partial):
        assert weights(function) == set(BLOCKS[2:])


def test_clashing_names_take_those_of_their_variables() -> None:
    teacher, student = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)
    other, gain = Model(), nn.Parameter(normal(4))
    found = weights(lambda x: other.head(teacher(x) - student(x) * gain))
    assert found == {"teacher.weight", "student.weight", "gain", "embed.weight"}
    found = weights(lambda x: nn.RMSNorm(4)(nn.RMSNorm(4)(x)))
    assert found == {"rms_norm.weight", "rms_norm_2.weight"}


def test_a_profile_names_modules_and_lines() -> None:
    module = tenfuse.compile(tenfuse.trace(Model(), ids=TOKENS), "cpu")
    rows = json.loads(module.profile({"ids": np.arange(3)}).to_json())["rows"]
    assert any(node.startswith("blocks.1.0@test_nn.py:") for row in rows for node in row["nodes"])


def test_loading_lists_every_fault_and_changes_nothing() -> None:
    model, state = Model(), Model().state_dict()
    before = model.state_dict()
    del state["blocks.0.0.bias"], state["shift"], state["head.weight"]
    extra = {"a": normal(1), "b": normal(1)}
    with pytest.raises(tenfuse.InputError) as raised:
        model.load_state_dict(state | extra | {"blocks.1.0.weight": normal(4, 5)})
    assert str(raised.value).splitlines()[1:] == [
        "  missing: blocks.0.0.bias, shift",
        "  unexpected: a, b",
        "  misshapen: blocks.1.0.weight is [4, 5] but must be [4, 4]",
    ]
    with pytest.raises(tenfuse.InputError, match="tied but different"):
        model.load_state_dict(before | {"head.weight": normal(6, 4)})
    np.testing.assert_equal(model.state_dict(), before)
    unmatched = model.load_state_dict(state | extra, strict=False)
    assert unmatched == (["blocks.0.0.bias", "shift"], ["a", "b"])
    np.testing.assert_equal(model.head.weight.numpy(), state["embed.weight"])


def test_a_file_loads_into_the_type_of_the_module(tmp_path: Path) -> None:
    weight = normal(2, 4)
    entry = {"dtype": "F32", "shape": [2, 4], "data_offsets": [0, 32]}
    header, path = json.dumps({"weight": entry}).encode(), tmp_path / "model.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + weight.tobytes())
    layer = nn.Linear(4, 2, bias=False).to("float16")
    layer.load_state_dict(path)
    np.testing.assert_array_equal(layer.weight.numpy(), weight.astype(np.float16), strict=True)
    assert Model().to(np.float64).scratch.dtype == np.int64


def test_initial_values_follow_the_seed_and_pytorch_s_distributions() -> None:
    def drawn(seed: int) -> list[Any]:
        nn.manual_seed(seed)
        layers = nn.Conv2d(50, 40, (2, 2), groups=2), nn.Embedding(100, 40)
        return [layer.weight.numpy() for layer in layers]

    conv, table = drawn(1)
    np.testing.assert_equal(drawn(1), [conv, table])
    assert not np.array_equal(drawn(2)[0], conv)
    assert (conv.min(), conv.max()) == pytest.approx((-0.1, 0.1), abs=1e-3)
    assert (table.mean(), table.std()) == pytest.approx((0, 1), abs=0.05)


def test_a_copy_keeps_its_ties_and_shares_nothing() -> None:
    model = Model()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        np.testing.assert_equal(twin.state_dict(), model.state_dict())
        twin.embed.weight.assign(np.zeros((6, 4)))
        assert not twin.head.weight.numpy().any()
        assert model.head.weight.numpy().all()


@pytest.mark.parametrize(
    ("layer", "state", "result"),
    [
        (nn.Conv1d(4, 6, 3, groups=2), {"weight": (6, 2, 3), "bias": (6,)}, (2, 6, 7)),
        (nn.Conv3d(4, 5, (1, 2, 3), bias=False), {"weight": (5, 4, 1, 2, 3)}, (2, 5, 9, 8, 7)),
        (nn.ConvTranspose1d(4, 6, 3, 2), {"weight": (4, 6, 3), "bias": (6,)}, (2, 6, 19)),
        (nn.GroupNorm(2, 4), {"weight": (4,), "bias": (4,)}, (2, 4, 9)),
        (nn.LayerNorm((4, 9), bias=False), {"weight": (4, 9)}, (2, 4, 9)),
        (
            nn.BatchNorm2d(4, affine=False),
            {"running_mean": (4,), "running_var": (4,), "num_batches_tracked": ()},
            (2, 4, 9, 9),
        ),
        (nn.MaxPool2d(2, ceil_mode=True), {}, (2, 4, 5, 5)),
        (nn.AvgPool1d(3), {}, (2, 4, 3)),
        (nn.AdaptiveAvgPool3d(2), {}, (2, 4, 2, 2, 2)),
        (nn.Upsample(scale_factor=1 / 3, mode="bicubic"), {}, (2, 4, 3, 3)),
    ],
)
def test_layouts(layer: nn.Module, state: dict[str, Any], result: tuple[int, ...]) -> None:
    assert {name: value.shape for name, value in layer.state_dict().items()} == state
    assert evaluate(layer, normal(2, 4, *[9] * (len(result) - 2))).shape == result


def test_multihead_attention() -> None:
    layer, x, padding = nn.MultiheadAttention(8, 2), normal(5, 3, 8), normal(3, 5) > 0.5
    layer.load_state_dict({"in_proj_bias": normal(24)}, strict=False)
    state = layer.state_dict()
    projected = x @ state["in_proj_weight"].T + state["in_proj_bias"]
    q, k, v = projected.reshape(5, 3, 3, 2, 4).transpose(2, 1, 3, 0, 4)
    scores = np.exp(q @ k.mT / 2) * ~padding[:, None, None]
    heads = (scores / scores.sum(3, keepdims=True) @ v).transpose(2, 0, 1, 3).reshape(5, 3, 8)
    got = evaluate(lambda x, padding: layer(x, x, x, padding)[0], x, padding, fixed={8})
    assert_close(got, heads @ state["out_proj.weight"].T)


def test_decoding_with_a_carried_cache_matches_one_causal_pass() -> None:
    layer, x = nn.GroupedQueryAttention(16, 4, 2, rotary_base=100), normal(1, 6, 16)

    def step(x: Var, k: Var, v: Var) -> dict[str, Var]:
        y, (keys, values) = layer(x, is_causal=True, past=(k, v))
        return {"y": y, "keys": keys, "values": values}

    past, empty = Spec((1, 2, "past", 4)), np.zeros((1, 2, 0, 4), np.float32)
    module = tenfuse.compile(tenfuse.trace(step, x=Spec((1, "new", 16)), k=past, v=past), "cpu")
    state = module.carry({"keys": "k", "values": "v"})
    parts = [state.run({"x": x[:, :3], "k": empty, "v": empty})["y"]]
    parts += [state.run({"x": part})["y"] for part in (x[:, 3:4], x[:, 4:])]
    whole = evaluate(lambda x: layer(x, is_causal=True)[0], x, fixed={16})
    assert_close(np.concatenate(parts, 1), whole)


def test_a_timestep_embedding_adds_its_condition_first() -> None:
    layer, x, c = nn.TimestepEmbedding(4, 6, cond_proj_dim=2), normal(3, 4), normal(3, 2)
    state = layer.state_dict()
    h = (x + c @ state["cond_proj.weight"].T) @ state["linear_1.weight"].T + state["linear_1.bias"]
    expected = h / (1 + np.exp(-h)) @ state["linear_2.weight"].T + state["linear_2.bias"]
    assert_close(evaluate(layer, x, c), expected)


def test_the_diffusion_example_keeps_its_accuracy_in_half_types() -> None:
    example = Path(__file__).parents[2] / "examples" / "diffusion_block.py"
    errors = runpy.run_path(str(example))["errors"]()
    assert 0 < errors["float16"]["sinusoids"] < 1e-3
    assert 0 < errors["bfloat16"]["sinusoids"] < 5e-3
    assert errors["float16"]["y"] < 1e-2
    assert errors["bfloat16"]["y"] < 5e-2
