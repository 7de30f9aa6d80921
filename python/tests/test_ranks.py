"""Calls that break what an import presumes, and ranks that depend on inputs or on data."""

import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest
from models import Check, written
from traced import Array, assert_close, normal

import tenfuse

F = np.float32
SELECTED = "at = NonZero(x) t = Transpose(at)"
COUNTS = [(np.arange(4) < count).astype(F) * 3 for count in (2, 1, 0, 1, 4)]
SQUEEZED = "(float[b, 3] x) => (float[] y) { h = MatMul(x, w) s = Squeeze(h) y = Mul(s, s) }"
ANY_RANK = "(float[] x) => (float[] y) { h = MatMul(x, w) y = Mul(h, h) }"
BY_AXIS = """(float[b, 3] x, int64[1] axis = {0}) => (float[] y)
    { h = MatMul(x, w) s = Unsqueeze(h, axis) y = Mul(s, s) }"""
BY_DATA = """(float[b, 3] x) => (float[] y) <float nought = {0}, int64 first = {0}>
    { c = Gather <axis = 1> (x, first) keep = Less(nought, c) r = Compress <axis = 0> (x, keep)
      h = MatMul(r, w) s = Squeeze(h) y = Mul(s, s) }"""
REUSED = "(float[n, n] x) => (float[] y) { h = MatMul(x, w) y = Mul(h, h) }"
SQUARES = pytest.mark.parametrize("text", [SQUEEZED, ANY_RANK, BY_AXIS, BY_DATA, REUSED])
W = normal(3, 2)
BATCHES = [abs(normal(rows, 3)) for rows in (3, 1, 2, 1, 3)]


def test_one_name_for_sizes_that_differ(check: Check) -> None:
    text = "(float[n, n] a, float[n] b) => (y) { s = Shape(a) y = Concat <axis = 0> (s, s) }"
    calls = [(normal(*shape), normal(n)) for shape, n in [((2, 2), 2), ((2, 5), 2), ((3, 3), 1)]]
    check(text, lambda a, _: list(a.shape) * 2, *calls)


def test_a_sum_of_names_need_not_hold(check: Check) -> None:
    model = written("(float[p] a, float[n] b, float[c] all) => (y) { y = Shape(all) }")
    model.graph.input[2].type.tensor_type.shape.dim[0].dim_param = "p + n"
    check(model, lambda *x: [len(x[2])], *[(normal(2), normal(3), normal(n)) for n in (5, 9)])


def test_sizes_that_must_agree_are_still_refused_by_name() -> None:
    module = tenfuse.compile(written("(float[n] a, float[n] b) => (y) { y = Add(a, b) }"), "cpu")
    with pytest.raises(tenfuse.InputError, match=r"input 'b' must be f32\[n\].*n = 5.*Add"):
        module.run({"a": normal(5), "b": normal(4)})


def test_a_model_that_is_valid_only_if_sizes_with_one_name_differ(check: Check) -> None:
    text = """(float[n] a, float[n] b) => (y) <int64[1] one = {1}> { p = Shape(a) q = Shape(b)
        more = Sub(p, q) gaps = Sub(more, one) y = ConstantOfShape(gaps) }"""
    check(text, lambda a, b: np.zeros(len(a) - len(b) - 1), (normal(5), normal(2)))
    with pytest.raises(tenfuse.ModelError, match="ConstantOfShape"):
        tenfuse.load(written(text.replace("Sub(p, q)", "Sub(p, p)")))


def test_a_scalar_may_come_in_any_shape(check: Check) -> None:
    text = """(float s, int64 n) => (y, r) <int64 zero = {0}, int64 one = {1}>
        { y = Neg(s) r = Range(zero, n, one) }"""
    calls = [(F(2), 3), (F([2]), [3]), (F([[2]]), 1), (normal(4), [0])]
    check(text, lambda s, n: (-s, np.arange(n.item())), *calls)


def test_a_squeeze_of_what_data_selects(check: Check) -> None:
    text = f"(float[n] x) => (s, y) {{ {SELECTED} s = Squeeze(t) y = Gather(x, s) }}"
    check(text, lambda x: (np.argwhere(x).squeeze(), x[np.argwhere(x).squeeze()]), *COUNTS)


def test_a_shape_follows_a_rank_from_data(check: Check) -> None:
    text = f"""(float[n] x) => (y, z) <int64[1] two = {{2}}> {{ {SELECTED} s = Squeeze(t)
        own = Shape(s) more = Concat <axis = 0> (own, two) y = ConstantOfShape(more)
        rank = Shape(own) z = Unsqueeze(s, rank) }}"""

    def expected(x: Array) -> Any:
        at = np.argwhere(x).squeeze()
        return np.zeros((*at.shape, 2)), at[..., None]

    check(text, expected, *COUNTS)


def test_a_shape_from_a_branch_has_only_the_lengths_of_its_arms(check: Check) -> None:
    text = """(float[n] x) => (y) { s = ReduceSum(x) c = Cast <to = 9> (s) n = Shape(x)
        own = If(c) <then_branch = a () => (p) { p = Identity(n) },
                     else_branch = b () => (q) { q = Concat <axis = 0> (n, n) }>
        y = ConstantOfShape(own) }"""
    assert len(tenfuse.load(written(text)).outputs[0].shape) == 2
    check(text, lambda x: np.zeros(4 if x.any() else (4, 4)), *COUNTS[1:3])


def test_axes_follow_a_rank_from_data(check: Check) -> None:
    text = f"""(float[n] x) => (y) <int64 zero = {{0}}, int64 one = {{1}}> {{ {SELECTED}
        s = Squeeze(t) own = Shape(s) rank = Size(own) all = Range(zero, rank, one)
        y = ReduceSum <keepdims = 0> (s, all) }}"""
    check(text, lambda x: np.argwhere(x).sum(), *COUNTS[:2])


def test_many_ranks_from_data_are_joined_at_once() -> None:
    parts = [f"s{at}" for at in range(24)]
    each = " ".join(f"t{s} = NonZero(x) {s} = Squeeze(t{s})" for s in parts)
    text = f"""(float[n, m] x) => (y) {{ {each} y = Concat <axis = 0> ({", ".join(parts)}) }}"""
    module = tenfuse.compile(written(text), "interp")
    assert module.run({"x": F([[0, 1]])})["y"].tolist() == [0, 1] * 24


@pytest.mark.parametrize(
    "body",
    [
        f"{SELECTED} s = Squeeze(t) y = Shape(s)",
        f"{SELECTED} y = Squeeze(t)",
        """k = Cast <to = 7> (x) n = ReduceMax <keepdims = 0> (k) y = Loop(n, "", n)
        <body = b (i, go, old) => (on, new) { on = Identity(go) new = Add(old, k) }>""",
        """m = ReduceMax(x) c = Cast <to = 9> (m) s = If(c) <then_branch = a () => (p)
        { p = Squeeze(x) }, else_branch = b () => (q) { q = Squeeze(x) }>
        r = Shape(s) y = Size(r)""",
    ],
)
def test_an_output_is_the_same_when_it_is_asked_for_alone(body: str) -> None:
    text = f"(float[n] x) => (y, z) {{ {body} z = Neg(x) }}"
    session = tenfuse.InferenceSession(written(text).SerializeToString())
    for x in [*COUNTS[:3], F([1])]:
        (alone,), (together, _) = session.run(["y"], {"x": x}), session.run(None, {"x": x})
        np.testing.assert_array_equal(alone, together, strict=True)


def test_a_model_that_is_valid_only_for_a_size_of_1(check: Check) -> None:
    text = """(float[b, 2] x) => (float[] y) <float[1] end = {7}>
        { s = Squeeze(x) y = Concat <axis = 0> (s, end) }"""
    check(text, lambda x: np.append(x, 7), normal(1, 2))
    with pytest.raises(tenfuse.Error, match="Concat"):
        tenfuse.compile(written(text), "cpu").run({"x": normal(2, 2)})
    with pytest.raises(tenfuse.ModelError, match="Concat"):
        tenfuse.load(written(text.replace("float[1] end", "float[1, 1, 1] end")))


def test_an_axis_from_a_large_input_or_a_loop(check: Check) -> None:
    text = "(float[n] x) => (y) { a = ArgMax(x) y = Unsqueeze(x, a) }"
    check(text, lambda x: np.expand_dims(x, x.argmax()), F([3, 1]), F([1, 3, 2]))
    with pytest.raises(tenfuse.InputError, match="axis"):
        tenfuse.compile(written(text), "cpu").run({"x": F([1, 2, 3])})
    check(
        """(float[2, 3] x, int64 n) => (y) { y = Loop(n, "", x) <body = b (i, go, old) => (on, new)
        { on = Identity(go) new = CumSum(old, i) }> }""",
        lambda x, n: [x, x.cumsum(0), x.cumsum(0).cumsum(1)][n],
        *[(normal(2, 3), n) for n in range(3)],
    )


def test_a_state_that_gains_an_axis_in_each_iteration(check: Check) -> None:
    check(
        """(float x, int64 n) => (y) <int64[1] a = {0}> { y = Loop(n, "", x)
        <body = b (i, go, old) => (on, new) { on = Identity(go) new = Unsqueeze(old, a) }> }""",
        lambda x, n: x.reshape([1] * int(n)),
        *[(F(2), n) for n in (3, 0, 1)],
    )


def test_a_loop_collects_a_rank_from_data(check: Check) -> None:
    text = f"""(float[n] x, int64 k) => (y) {{ y = Loop(k, "")
        <body = b (i, go) => (on, s) {{ on = Identity(go) {SELECTED} s = Squeeze(t) }}> }}"""
    check(text, lambda x, k: [np.argwhere(x).squeeze()] * int(k), *[(x, 2) for x in COUNTS])


def test_no_iterations_collect_what_the_body_declares(check: Check) -> None:
    text = """(float[n, 2] x, int64 k) => (y, z) <int64[1] zero = {0}, int64[1] one = {1}> {
        rows, z = Loop(k, "") <body = b (i, go) => (on, float[1, 2] row, float[2] s) {
            on = Identity(go) from = Unsqueeze(i, zero) to = Add(from, one) row = Slice(x, from, to)
            n = Shape <end = 1> (row) c = Equal(n, one)
            s = If(c) <then_branch = a () => (p) { p = Squeeze(row, zero) },
                       else_branch = e () => (q) { q = Identity(row) }> }>
        y = Squeeze(rows, one) }"""
    check(text, lambda x, k: (x[:k], x[:k]), *[(normal(3, 2), k) for k in (0, 2)])


def test_a_branch_that_cannot_be_fails_only_when_it_is_taken() -> None:
    text = """(float[n, 2] x) => (y) <float nought = {0}, float[3] row = {1, 2, 3}>
        { s = ReduceSum <keepdims = 0> (x) c = Less(s, nought)
          y = If(c) <then_branch = a () => (p) { p = Add(x, row) },
                     else_branch = b () => (q) { q = Neg(x) }> }"""
    module = tenfuse.compile(written(text), "cpu")
    assert_close(module.run({"x": F([[1, 2]])})["y"], [[-1, -2]])
    with pytest.raises(tenfuse.InputError, match=r"If.*Add"):
        module.run({"x": F([[-1, -2]])})


def test_a_computed_size_of_0_copies(check: Check) -> None:
    text = f"""(float[n] x, float[m] other) => (y, z) <int64[1] rest = {{-1}}>
        {{ m = Shape(other) s = Concat <axis = 0> (m, rest) y = Reshape(x, s) {SELECTED}
           k = Shape <end = 1> (t) u = Concat <axis = 0> (k, rest) z = Reshape(x, u) }}"""

    def expected(x: Array, other: Array) -> Any:
        return x.reshape(len(other) or 4, -1), x.reshape(np.count_nonzero(x) or 4, -1)

    check(text, expected, *[(x, normal(m)) for x, m in zip(COUNTS, (2, 0, 2, 4, 0), strict=True)])


@pytest.mark.parametrize("allowzero", [0, 1])
def test_a_computed_size_of_minus_1_is_inferred(check: Check, allowzero: int) -> None:
    text = f"""(float[n] x) => (y) <int64[1] four = {{4}}, int64[1] two = {{2}}>
        {{ n = Shape(x) rows = Sub(n, four) less = Sub(rows, two) one = Div(two, two)
           k = Sub(less, one) s = Concat <axis = 0> (k, two)
           y = Reshape <allowzero = {allowzero}> (x, s) }}"""
    check(text, lambda x: x.reshape(-1, 2), normal(14), normal(6))


def test_sizes_past_what_floats_and_int32_hold(check: Check) -> None:
    text = """(float[n, 0] x) => (y, z) <float half = {0.5}, int32 many = {1000}>
        { n = Shape <end = 1> (x) f = Cast <to = 1> (n) p = Mul(f, half) k = Cast <to = 7> (p)
          none = Shape <start = 1> (x) s = Concat <axis = 0> (k, none) e = ConstantOfShape(s)
          y = Shape(e) i = Cast <to = 6> (n) z = Mul(i, many) }"""

    def expected(x: Array) -> Any:
        return [int(F(len(x)) * F(0.5)), 0], np.int32([len(x)]) * 1000

    check(text, expected, *[np.empty((n, 0), F) for n in (5, 2**24 + 3)])


def test_a_scaled_length_is_rounded_before_it_is_added_to(check: Check) -> None:
    text = """(float[n] x, float gain) => (y, z) <float c = {0.7}> { n = Shape(x)
        f = Cast <to = 1> (n) p = Mul(f, c) s = Add(p, c) y = Cast <to = 7> (s)
        q = Mul(f, gain) t = Add(gain, q) z = Cast <to = 7> (t) }"""
    calls = [(normal(n), F(0.7)) for n in (9, 99)]
    check(text, lambda x, c: ([int(F(len(x)) * c + c)],) * 2, *calls)


def test_an_empty_part_need_not_fit_the_others(check: Check) -> None:
    text = "(float[a, b] x, float[c, d] z) => (y) { y = Concat <axis = 0> (x, z) }"
    calls = [
        (normal(0, 0), normal(2, 3)),
        (normal(2, 3), normal(0, 5)),
        (normal(0, 1), normal(0, 2)),
    ]
    check(text, lambda x, z: z if len(z) else x, *calls)
    with pytest.raises(tenfuse.InputError, match="differ in size"):
        tenfuse.compile(written(text), "cpu").run({"x": normal(1, 2), "z": normal(1, 3)})


def test_a_scan_of_opset_8_with_lengths(check: Check) -> None:
    text = """(int64[b] lens, float[b] first, float[b, 3] x) => (last, all) {
        last, all = Scan <num_scan_inputs = 1, directions = [1],
            body = b (old, e) => (new, out) { new = Add(old, e) out = Identity(new) }>
            (lens, first, x) }"""
    call = ([3, 2], F([0, 10]), F([[1, 2, 3], [4, 5, 6]]))
    check(written(text, 8), lambda *_: ([6, 19], [[3, 5, 6], [15, 19, 0]]), call)


def test_a_map_over_a_sequence_of_any_length(check: Check) -> None:
    check(
        """(float[n, 2] x, float gain) => (y) { rows = SplitToSequence(x)
        made = SequenceMap <body = b (row, g) => (float[] out) { out = Mul(row, g) }> (rows, gain)
        y = ConcatFromSequence <axis = 1> (made) }""",
        lambda x, gain: x.reshape(1, -1) * gain,
        *[(normal(n, 2), F(3)) for n in (3, 1)],
    )


def test_an_optional_input_is_described_and_may_be_none() -> None:
    text = "(float[n] x, optional(float[]) z) => (bool has) { has = OptionalHasElement(z) }"
    graph = tenfuse.load(written(text))
    assert [(port.shape, port.optional) for port in graph.inputs] == [
        (("n",), False),
        (("...",), True),
    ]
    assert not graph.specialize({"z": normal(2)}).is_deferred
    session = tenfuse.InferenceSession(written(text).SerializeToString())
    assert [arg.type for arg in session.get_inputs()] == [
        "tensor(float)",
        "optional(tensor(float))",
    ]
    for more, expected in [({}, False), ({"z": None}, False), ({"z": normal(1, 2)}, True)]:
        assert session.run(None, {"x": normal(2), **more}) == [expected]


@SQUARES
def test_gradients_of_every_variant(text: str) -> None:
    module = tenfuse.compile(tenfuse.grad(tenfuse.load(written(text, w=W)), "y", ["x", "w"]), "cpu")
    assert [port.name for port in module.outputs] == ["y", "dy_dx", "dy_dw"]
    for x in BATCHES:
        outputs = module.run({"x": x})
        assert list(outputs) == ["y", "dy_dx", "dy_dw"]
        assert_close(outputs["y"].squeeze(), ((x @ W) ** 2).squeeze())
        assert_close([outputs["dy_dx"], outputs["dy_dw"]], [2 * x @ W @ W.T, 2 * x.T @ x @ W])


def test_a_cotangent_has_the_rank_that_data_gives_its_output() -> None:
    graph = tenfuse.load(written(BY_DATA.replace("float[b, 3] x", "float[] x"), w=W))
    module = tenfuse.compile(tenfuse.grad(graph, "y", ["w"], cotangent="dy"), "cpu")
    for x in BATCHES:
        dy = normal(len(x), 2)
        outputs = module.run({"x": x, "dy": dy.squeeze()})
        assert_close(outputs["y"], ((x @ W) ** 2).squeeze())
        assert_close(outputs["dy_dw"], 2 * x.T @ (x @ W * dy))
    with pytest.raises(tenfuse.InputError, match="rank"):
        module.run({"x": BATCHES[1], "dy": normal(1, 2)})


def test_a_deferred_gradient_checks_its_names_at_once() -> None:
    graph = tenfuse.load(written(ANY_RANK, w=W))
    assert [port.name for port in graph.weights] == ["w"]
    for of, wrt in [("z", "x"), ("y", "v")]:
        with pytest.raises(tenfuse.InputError, match=r"'[zv]'"):
            tenfuse.grad(graph, of, [wrt])


@SQUARES
def test_training_goes_on_across_variants_and_checkpoints(text: str, tmp_path: Path) -> None:
    def trainer() -> tenfuse.Trainer:
        optimiser = tenfuse.optim.SGD(lr=0.01, momentum=0.5)
        return tenfuse.Trainer(tenfuse.load(written(text, w=W)), optimiser, loss="y", target="cpu")

    running, w, speed = trainer(), W, 0
    for at, x in enumerate(BATCHES):
        running.step({"x": x})
        speed = 0.5 * speed + 2 * x.T @ x @ w
        w = w - 0.01 * speed
        if at == 2:
            running.save_checkpoint(tmp_path / "run.safetensors")
            running = trainer()
            running.load_checkpoint(tmp_path / "run.safetensors")
        assert_close(running.weights()["w"], w)
    trained = tenfuse.compile(running.graph(), "cpu")
    for x in BATCHES[:2]:
        assert_close(trained.run({"x": x})["y"].squeeze(), ((x @ w) ** 2).squeeze())


def test_each_variant_trains_the_weights_that_it_reads() -> None:
    text = """(float[] x) => (float[] y) <int64[1] one = {1}> { s = Shape(x) r = Shape(s)
        c = Equal(r, one)
        y = If(c) <then_branch = a () => (p) <float[1] u = {1}> { p = Mul(x, u) },
                   else_branch = b () => (q) <float[1] v = {2}> { q = Mul(x, v) }> }"""
    graph = tenfuse.load(written(text))
    trainer = tenfuse.Trainer(graph, tenfuse.optim.SGD(lr=1), loss="y", target="cpu")
    for x in (F([3]), F([[5]]), F([4])):
        trainer.step({"x": x})
    assert {name: x.item() for name, x in trainer.weights().items()} == {"u": -6, "v": -3}
    outputs = tenfuse.compile(tenfuse.grad(graph, "y", ["u", "v"]), "cpu").run({"x": F([3])})
    assert (outputs["dy_du"], outputs["dy_dv"]) == (3, 0)


@pytest.mark.parametrize("text", [SQUEEZED, ANY_RANK, BY_DATA])
def test_variants_survive_saving_and_can_be_profiled_and_fixed(text: str) -> None:
    graph, x = tenfuse.load(written(text, w=W)), BATCHES[1]
    module = pickle.loads(pickle.dumps(tenfuse.compile(graph, "cpu")))
    expected = (x @ W) ** 2 if text == ANY_RANK else (x @ W)[0] ** 2
    assert_close(module.run({"x": x})["y"], expected)
    assert '"kind":"kernel"' in module.profile({"x": x}).to_json()
    assert_close(tenfuse.compile(graph.specialize({"x": x}), "cpu").run({})["y"], expected)


@pytest.mark.parametrize(
    ("text", "line", "said"),
    [
        (SQUEEZED, "run m.onnx", "y: f32[2]"),
        (SQUEEZED, "inspect m.onnx", "memory for one call"),
        (ANY_RANK, "inspect m.onnx --inputs in.npz", "x_0=2, x_1=3"),
    ],
)
def test_the_command_line_finds_sizes(text: str, line: str, said: str, tmp_path: Path) -> None:
    onnx.save(written(text, w=W), tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", x=normal(2, 3))
    command = [sys.executable, "-m", "tenfuse", *line.split()]
    assert said in subprocess.check_output(command, cwd=tmp_path, text=True)


def test_carried_state_passes_between_variants() -> None:
    text = """(float[2] old, float[b, 2] x) => (new, s) <int64[1] rows = {0}>
        { s = Squeeze(x) sum = ReduceSum <keepdims = 0> (x, rows) new = Add(old, sum) }"""
    state, total = tenfuse.compile(written(text), "cpu").carry({"new": "old"}), F([0, 0])
    for at, x in enumerate([normal(2, 2), normal(1, 2), normal(3, 2)]):
        assert_close(state.run({"x": x} | ({} if at else {"old": total}))["s"], x.squeeze())
        total = total + x.sum(0)
        assert_close(state.get("old"), total)
