"""Accumulation, groups, schedules, mixed precision, evaluation and whole runs."""

import math

import ml_dtypes
import numpy as np
import pytest

import tenfuse
from tenfuse import Spec, Trainer, nn, ops, optim

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((16, 3), np.float32)
LABELS = RANDOM.integers(0, 2, 16)
BATCHES = [{"x": X[at : at + 4], "label": LABELS[at : at + 4]} for at in range(0, 16, 4)]


def classifier(*middle):
    nn.manual_seed(1)
    model = nn.Sequential(nn.Linear(3, 5), *middle, nn.Tanh(), nn.Linear(5, 2))

    def forward(x, label):
        logits = model(x)
        return {"loss": ops.cross_entropy(logits, label), "logits": logits}

    return tenfuse.trace(forward, x=Spec(("n", 3), "float32"), label=Spec(("n",), "int64"))


def slope(dtype="float32", start=0.0):
    """The loss is the sum of x times each of two weights, so their gradients are x."""

    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Parameter(np.full(1, start, dtype))
            self.second = nn.Parameter(np.full(1, start, dtype))

        def forward(self, x):
            return ((x * self.first).astype("float32") + (x * self.second).astype("float32")).sum()

    return tenfuse.trace(Two(), x=Spec((1,), dtype))


def moved(trainer, x=1.0, dtype="float32", **options):
    before = trainer.weights()
    trainer.step({"x": np.full(1, x, dtype)}, **options)
    return [float(before[name][0] - value[0]) for name, value in sorted(trainer.weights().items())]


def assert_same(first, second, **tolerance):
    assert first.keys() == second.keys()
    for name, value in first.items():
        np.testing.assert_allclose(value, second[name], **({"rtol": 0} | tolerance), err_msg=name)


@pytest.mark.parametrize("optimizer", [optim.SGD(lr=0.1, momentum=0.9), optim.AdamW(lr=0.01)])
def test_four_accumulated_batches_equal_one_large_one(optimizer):
    options = {"clip_norm": 0.05, "schedule": optim.Cosine(5)}
    large = Trainer(classifier(), optimizer, **options)
    small = Trainer(classifier(), optimizer, accumulate=4, **options)
    for _ in range(3):
        before = small.weights()
        for batch in BATCHES:
            assert_same(small.weights(), before)
            small.step(batch)
        large.step({"x": X, "label": LABELS})
        assert_same(small.weights(), large.weights(), atol=1e-6)
    assert (small.steps, small.updates) == (12, 3)


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (optim.Constant(warmup=2), [0, 0.5, 1, 1]),
        (optim.Linear(4), [1, 0.75, 0.5, 0.25, 0, 0]),
        (optim.Cosine(4, warmup=1, floor=0.2), [0, 1, 0.8, 0.4, 0.2, 0.2]),
    ],
)
def test_a_schedule_scales_the_rate_of_each_group(schedule, factors):
    groups = [optim.Group("*cond", lr=3.0)]
    trainer = Trainer(slope(), optim.SGD(lr=1.0), groups=groups, schedule=schedule)
    rates = [moved(trainer) for _ in factors]
    np.testing.assert_allclose(rates, np.outer(factors, [1, 3]), atol=1e-6)
    np.testing.assert_allclose(moved(trainer, lr=0.5), [0.5, 1.5], atol=1e-6)


def test_a_parameter_has_the_decay_of_the_first_group_that_names_it():
    groups = [optim.Group(["f*t"], weight_decay=0.0), optim.Group("*", weight_decay=0.5)]
    trainer = Trainer(slope(start=1.0), optim.AdamW(lr=0.5, weight_decay=0.1), groups=groups)
    assert moved(trainer, 0.0) == [0, 0.25]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"groups": [optim.Group("*third*")]}, "no trained weight '\\*third\\*'"),
        ({"groups": [optim.Group("first")], "frozen": "*ir*"}, "no trained weight 'first'"),
        ({"groups": [optim.Group("first", lr=-1)]}, "learning rate"),
        ({"groups": [{"params": "first"}]}, "optim.Group"),
        ({"parameters": "*x*"}, "no weight"),
        ({"accumulate": 0}, "accumulate"),
        ({"schedule": optim.Cosine(3, warmup=3)}, "longer than its warm-up"),
        ({"schedule": optim.Linear(3, floor=2)}, "floor"),
        ({"schedule": optim.Linear(2.5)}, "updates must be an integer"),
        ({"schedule": "cosine"}, "schedule"),
        ({"precision": "fp8"}, "precision"),
    ],
)
def test_bad_settings_are_refused(options, words):
    with pytest.raises(tenfuse.InputError, match=words):
        Trainer(slope(), optim.SGD(), **options)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_update_whose_gradient_is_not_finite_is_left_out(accumulate):
    def make():
        return Trainer(classifier(nn.BatchNorm1d(5)), optim.Adam(lr=0.1), accumulate=accumulate)

    trainer, untouched = make(), make()
    with pytest.warns(RuntimeWarning, match=f"step {accumulate} made no update|of the run"):
        trainer.fit(
            [BATCHES[0] | {"x": np.full((4, 3), np.nan, np.float32)}, *BATCHES][:accumulate]
        )
    assert (trainer.skipped, trainer.updates) == (1, 0)
    assert trainer.fit(BATCHES) == untouched.fit(BATCHES)
    assert_same(trainer.weights(), untouched.weights())


def test_master_weights_keep_updates_that_a_half_type_loses():
    def trained(**options):
        trainer = Trainer(slope(ml_dtypes.bfloat16, 1.0), optim.SGD(lr=2**-12), **options)
        trainer.fit([{"x": np.ones(1, ml_dtypes.bfloat16)}] * 64)
        return float(trainer.weights()["first"][0])

    assert (trained(), trained(precision="bf16")) == (1, 1 - 2**-6)


def test_the_loss_scale_halves_on_overflow_and_doubles_in_calm():
    trainer = Trainer(slope("float16"), optim.SGD(lr=2**-4), precision="f16")
    assert trainer.loss_scale == 2**16
    # The scaled gradient is too large for f16 until the scale is 2**13.
    assert [moved(trainer, 4, "float16")[0] for _ in range(4)] == [0, 0, 0, 0.25]
    assert (trainer.loss_scale, trainer.skipped) == (2**13, 3)
    trainer.fit([{"x": np.zeros(1, "float16")}] * 1998)
    assert trainer.loss_scale == 2**13
    moved(trainer, 0, "float16")
    assert trainer.loss_scale == 2**14


def test_evaluation_uses_the_present_weights_and_no_dropout():
    trainer = Trainer(classifier(nn.Dropout(0.5)), optim.SGD(lr=0.5))
    for batch in BATCHES[:2]:
        trainer.step(batch)
        want = tenfuse.compile(trainer.graph()).run(batch)
        assert_same(trainer.evaluate(batch), want)
        assert_same(trainer.predict({"x": batch["x"]}), {"logits": want["logits"]}, atol=1e-6)
    assert trainer.steps == 2
    with pytest.raises(tenfuse.InputError, match="missing input 'label'"):
        trainer.evaluate({"x": X})
    with pytest.raises(tenfuse.InputError, match="every output needs one of the inputs 'x'"):
        trainer.predict({"label": LABELS})
    with pytest.raises(tenfuse.InputError, match="no input 'z'"):
        trainer.predict({"z": X})


def test_a_branch_does_not_need_the_sizes_of_the_labels():
    def forward(x, label):
        y = ops.cond(x.sum() > 0, layer, lambda x: x * 2, (x,))
        return {"y": y, "loss": y.sum() * label.sum()}

    layer = nn.Linear(3, 3)
    graph = tenfuse.trace(forward, x=Spec(("n", 3), "float32"), label=Spec(("m",), "float32"))
    assert_same(Trainer(graph, optim.SGD()).predict({"x": -abs(X)}), {"y": -2 * abs(X)})


def test_accumulation_can_start_from_a_checkpoint_without_it(tmp_path):
    first = Trainer(classifier(), optim.Adam(lr=0.1))
    second = Trainer(classifier(), optim.Adam(lr=0.1), accumulate=4)
    first.step(BATCHES[0])
    first.save_checkpoint(tmp_path / "run.safetensors")
    second.load_checkpoint(tmp_path / "run.safetensors")
    first.step({"x": X, "label": LABELS})
    second.fit(BATCHES)
    assert_same(first.weights(), second.weights(), atol=1e-6)


@pytest.mark.parametrize("stop", [0, 3, 4, 6])
def test_a_run_that_is_broken_off_resumes_bit_for_bit(tmp_path, stop):
    def make():
        options = {"accumulate": 3, "schedule": optim.Cosine(4, warmup=1), "precision": "f16"}
        return Trainer(classifier(nn.Dropout(0.2)), optim.AdamW(lr=0.1), **options)

    def shuffled(epoch):
        return BATCHES[epoch:] + BATCHES[:epoch]

    def broken(epoch):
        for at, batch in enumerate(shuffled(epoch)):
            if 4 * epoch + at == stop:
                raise KeyboardInterrupt
            yield batch

    whole, resumed, path = make(), make(), tmp_path / "run.safetensors"
    losses = whole.fit(shuffled, epochs=3)
    with pytest.raises(KeyboardInterrupt):
        make().fit(broken, 3, path)
    assert resumed.fit(shuffled, 3, path) == losses[stop:]
    assert_same(resumed.weights(), whole.weights())
    with pytest.warns(RuntimeWarning, match="had finished all 3 epochs"):
        assert make().fit(shuffled, 3, path) == []
    resumed.step(BATCHES[0])
    with pytest.raises(tenfuse.InputError, match="its 12 steps would undo the trainer's 13"):
        resumed.fit(shuffled, 4, path)
    assert all(map(math.isfinite, losses))


def test_a_checkpoint_is_written_as_often_as_asked(tmp_path):
    path, reader, seen = tmp_path / "run.safetensors", Trainer(classifier(), optim.SGD()), []

    def watched():
        for batch in BATCHES:
            yield batch
            reader.load_checkpoint(path)
            seen.append(reader.steps)

    Trainer(classifier(), optim.SGD()).fit(watched(), checkpoint=path, save_every=2)
    assert seen == [0, 2, 2, 4]


def test_a_run_that_cannot_go_on_says_why(tmp_path, capsys):
    trainer = Trainer(classifier(), optim.SGD())
    with pytest.raises(tenfuse.FileError, match="absent"):
        trainer.fit(BATCHES, checkpoint=tmp_path / "absent" / "run.safetensors")
    with pytest.raises(tenfuse.InputError, match="iterable of dicts"):
        trainer.fit(BATCHES[0])
    assert trainer.steps == 0
    with pytest.raises(tenfuse.InputError, match="epoch 2 has no batches"):
        trainer.fit(iter(BATCHES), epochs=2, progress=True)
    assert "epoch 1/2" in capsys.readouterr().err
