"""Training."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping

from . import _native
from ._arguments import as_count, as_graph, as_names, as_number, check_name
from ._arrays import Array, kind, lend
from ._errors import InputError
from ._graph import Graph, Port, Source, as_path, ports
from ._module import Profile, by_name, compile_options, mark_applied, terms
from ._tune import TuneOptions
from .optim import SGD, Adam, Constant, Group, Optimizer, Schedule

Batch = Mapping[str, object]


class Trainer:
    """A model that is being trained. Each step is one call of one compiled program.

    The parameters and the optimiser's state stay on the device and are updated in place. The graph
    and any `nn` module that it came from keep their weights; `weights` and `graph` give the new
    ones.

    A step that raises changes nothing, unless the exception has `applied` set, as it does when
    Ctrl-C comes too late to stop the step. Its `result` is then what the step would have returned.

    Args:
        graph: A graph with the loss among its outputs, or anything that `load` takes.
        optimizer: One of `tenfuse.optim`.
        loss: The output to make smaller. It is summed unless it is a scalar. It may be left out if
            there is only one output, or one is called "loss".
        parameters: The weights to train. The default is all that are trainable. In a name, "*"
            stands for any text, and leaves out buffers. A weight that an exporter folded, as by
            transposing it, also answers to its original name.
        frozen: Weights to leave as they are. A batch norm whose running statistics are among them
            keeps normalising by those.
        clip_norm: Scales the gradients, taken as one vector, down to at most this length.
        clip_value: Limits each of their elements to this magnitude first.
        training: Whether dropout drops, and batch norm uses and records the batch's statistics.
        seed: Seeds dropout.
        accumulate: Updates the parameters once in this many steps, by the mean of their gradients.
        groups: Parameters with a learning rate or a weight decay of their own. Each belongs to the
            first group that names it.
        schedule: How the learning rates change from update to update.
        precision: "f16" or "bf16", for mixed precision. Every parameter is updated in f32, and with
            "f16" the loss is scaled.
        target: As for `compile`.
        threads: As for `compile`.
        opt_level: As for `compile`.
        tune: As for `compile`. It applies to the step, and not to `evaluate` or `predict`.
    """

    def __init__(
        self,
        graph: Graph | Source,
        optimizer: Optimizer,
        loss: str | None = None,
        *,
        parameters: str | Iterable[str] | None = None,
        frozen: str | Iterable[str] = (),
        clip_norm: float | None = None,
        clip_value: float | None = None,
        training: bool = True,
        seed: int = 0,
        accumulate: int = 1,
        groups: Iterable[Group] = (),
        schedule: Schedule | None = None,
        precision: str | None = None,
        target: str = "auto",
        threads: int | None = None,
        opt_level: int | None = None,
        tune: bool | TuneOptions = False,
    ) -> None:
        if not isinstance(optimizer, (SGD, Adam)):
            raise InputError(f"the optimizer must be one of tenfuse.optim, not {kind(optimizer)}")
        schedule = Constant() if schedule is None else schedule
        if not isinstance(schedule, Schedule):
            raise InputError(f"the schedule must be one of tenfuse.optim, not {kind(schedule)}")
        settings = {
            "parameters": None if parameters is None else as_names("parameters", parameters),
            "frozen": as_names("frozen", frozen),
            "clip_norm": as_number("clip_norm", clip_norm),
            "clip_value": as_number("clip_value", clip_value),
            "training": bool(training),
            "seed": as_count("the seed", seed),
            "accumulate": as_count("accumulate", accumulate, 1),
            "groups": _groups(groups),
            "schedule": schedule._native(),
            "precision": None if precision == "f32" else precision,
        }
        graph = as_graph(graph)
        if loss is None:
            loss = graph.outputs[0].name if len(graph.outputs) == 1 else "loss"
        check_name("loss", loss)
        options = compile_options(target, threads, opt_level, precision, tune=tune)
        self._native = _native.Trainer(graph._native, loss, optimizer, settings, options)
        self._loss = loss

    @property
    def steps(self) -> int:
        """How many steps it has taken."""
        return self._native.steps()

    @property
    def updates(self) -> int:
        """How many times it has updated the parameters."""
        return self._native.updates()

    @property
    def skipped(self) -> int:
        """How many updates it has left out, since their gradients were not finite."""
        return self._native.skipped()

    @property
    def loss_scale(self) -> float | None:
        """What the next step multiplies its loss by, if the precision is "f16"."""
        return self._native.loss_scale()

    @property
    def device(self) -> str:
        """Where it runs, such as "cpu" or "cuda:0"."""
        return self._native.device()

    @property
    def parameters(self) -> tuple[Port, ...]:
        """The weights that the optimiser changes."""
        return ports(self._native.parameters())

    def step(
        self,
        inputs: Mapping[str, object],
        *,
        lr: float | None = None,
        memory_limit: int | None = None,
    ) -> dict[str, Array]:
        """Take a step on a batch, and return the model's outputs from before the update.

        `lr` is a learning rate for this step alone, in place of the schedule; those of groups
        change in proportion. `memory_limit` is as in `Module.run`. An update whose gradient is not
        finite is left out, with a warning unless lowering the loss scale may mend it.
        """
        skipped = self.skipped
        receipt: list[list[tuple[str, _native.Output]]] = []
        try:
            self._native.step(lend(inputs), as_number("lr", lr), terms(memory_limit), receipt)
            if self.skipped > skipped and (self.loss_scale or 0) < 1:
                message = f"step {self.steps} made no update, since its gradient is not finite"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            return by_name(receipt[0])
        except BaseException as error:
            mark_applied(error, receipt, by_name)
            raise

    def evaluate(self, inputs: Batch, *, memory_limit: int | None = None) -> dict[str, Array]:
        """Run the model with the weights as they are now, and without dropout. Nothing changes.

        The first call after a step compiles the model for inference.
        """
        return by_name(self._native.infer(lend(inputs), False, terms(memory_limit)))

    def predict(self, inputs: Batch, *, memory_limit: int | None = None) -> dict[str, Array]:
        """As `evaluate`, without labels. It gives the outputs that need only the given inputs."""
        return by_name(self._native.infer(lend(inputs), True, terms(memory_limit)))

    def fit(
        self,
        batches: Iterable[Batch] | Callable[[int], Iterable[Batch]],
        epochs: int = 1,
        checkpoint: str | os.PathLike[str] | None = None,
        *,
        save_every: int | None = None,
        progress: bool | None = None,
    ) -> list[float]:
        """Take a step on each batch of each epoch, and return the losses of the steps that it took.

        Args:
            batches: An iterable, or a function that gives one for the number of an epoch, from 0.
            epochs: How often to go through them, counting the epochs of a run that is resumed.
            checkpoint: A `.safetensors` file to resume from, if it exists. The batches that were
                done are passed over, so an epoch must give the same ones each time. It is written
                every five minutes, after each epoch, and when an exception breaks off the run.
            save_every: Writes it after every so many steps, in place of every five minutes.
            progress: Whether to show a bar. By default that is done in a terminal or a notebook.
        """
        from tqdm.auto import tqdm

        if isinstance(batches, Mapping) or not (isinstance(batches, Iterable) or callable(batches)):
            raise InputError(f"the batches must be an iterable of dicts, not {kind(batches)}")
        path = None if checkpoint is None else as_path(checkpoint)
        every = None if save_every is None else as_count("save_every", save_every, 1)
        course = _native.Course(self._native, as_count("epochs", epochs), path, every)
        hidden, losses = None if progress is None else not progress, []
        updates = self.updates
        try:
            while position := course.next_epoch():
                (epoch, done), count = position, 0
                own = batches if isinstance(batches, Iterable) else batches(epoch)
                with tqdm(own, desc=f"epoch {epoch + 1}/{epochs}", disable=hidden) as bar:
                    for count, batch in enumerate(bar, 1):
                        if count > done:
                            losses.append(float(self.step(batch)[self._loss].sum(dtype=float)))
                            bar.set_postfix(loss=losses[-1], skipped=self.skipped, refresh=False)
                            course.after_step()
                course.after_epoch(count)
        finally:
            course.save()
        if epochs and not losses:
            message = f"the checkpoint had finished all {epochs} epochs, so no step was taken"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        elif losses and self.updates == updates:
            message = f"the {len(losses)} steps of the run made no update"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return losses

    def profile(self, inputs: Mapping[str, object]) -> Profile:
        """Take a step, and show where its time went."""
        receipt: list[_native.Profile] = []
        try:
            self._native.profile(lend(inputs), receipt)
            return Profile(receipt[0])
        except BaseException as error:
            mark_applied(error, receipt, Profile)
            raise

    def weights(self) -> dict[str, Array]:
        """Copy the parameters, the running statistics and whatever else a checkpoint changed."""
        return by_name(self._native.weights())

    def graph(self) -> Graph:
        """Make the model again, with its weights as they are now."""
        return Graph(self._native.graph())

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Write a `.safetensors` file to resume from. If that fails, an existing one is intact."""
        self._native.save_checkpoint(as_path(path))

    def load_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Go on from a checkpoint of the same model, optimiser and parameters, if it is intact."""
        self._native.load_checkpoint(as_path(path))

    def write_object(
        self, path: str | os.PathLike[str], *, name: str | None = None, cpu: str | None = None
    ) -> None:
        """Compile a step to an object file, with which a C program goes on from here.

        `name` and `cpu` are as for `tenfuse compile --emit object`.
        """
        for role, value in (("name", name), ("cpu", cpu)):
            if value is not None:
                check_name(role, value)
        self._native.write_object(as_path(path), name, cpu)

    def __repr__(self) -> str:
        return f"<tenfuse.Trainer on {self.device}, after {self.steps} steps>"


def _groups(groups: Iterable[Group]) -> list[tuple[list[str], float | None, float | None]]:
    listed = list(groups) if isinstance(groups, Iterable) else [groups]
    if not all(isinstance(group, Group) for group in listed):
        raise InputError(f"the groups must be a list of tenfuse.optim.Group, not {groups!r}")
    return [
        (
            as_names("a group's parameters", group.parameters),
            as_number("a group's lr", group.lr),
            as_number("a group's weight_decay", group.weight_decay),
        )
        for group in listed
    ]
