"""What runs on a worker: `training_step` and `prediction_step`, on a copy of the trainer.

The copy is the script's trainer as its brief describes it, around the tensors of the hosted module.
What a batch changes in it goes to the script and is undone here, so nothing lasts in a worker.
"""

import pickle
import random
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

import coordinator
from coordinator.torch import Model
from coordinator.transformers import (
    devices,
    generators,
    leftovers,
    patches,
    pickling,
    server,
    watch,
)
from coordinator.transformers.deferred import Journal, OutOfTurn
from coordinator.transformers.pickling import Packed
from coordinator.transformers.watch import ABSENT, Edit, Watch


class Brief(NamedTuple):
    """What has changed in the script since the trainer was pickled."""

    number: int
    packed: Packed  # The edits, the patches, and one more value for the batch.
    deferred: tuple[str, ...]
    arithmetic: devices.Arithmetic
    next_hook: int  # A hook that a batch registers must not take the id of one from the script.


class Turn(NamedTuple):
    """A batch's place in its step."""

    rank: int
    is_last: bool
    may_change: bool  # Whether no batch that needs this one's changes runs beside it.


class Outcome(NamedTuple):
    value: Any
    operations: list[Packed]
    edits: Packed | None


class Batches:
    """A hosted object with the next step's batches, so that each host has them at hand."""

    def __init__(self) -> None:
        self.jobs: list[tuple[bytes, bytes]] = []

    def put(self, jobs: list[tuple[bytes, bytes]]) -> None:
        """Each is a pickled brief, and a pickled turn with its batch."""
        self.jobs = jobs

    @coordinator.read_only
    def get(self, rank: int) -> tuple[bytes, bytes] | None:
        return self.jobs[rank] if rank < len(self.jobs) else None


class TrainerCopy:
    """Each worker has one. It is unpickled when it is first needed."""

    def __init__(self, packed: Packed, _: coordinator.WorkerInfo) -> None:
        self._packed = packed
        self._is_sound = False  # A closure that is interrupted while it tidies up leaves it false.
        self._hosted: list[Tensor] = []
        self._number, self._unedit = -1, list[Edit]()  # The brief in force, and what undoes it.
        self._arithmetic: devices.Arithmetic | None = None

    def run(
        self, net: nn.Module, brief: Brief, key: str, may_change: bool, work: Callable[..., Any]
    ) -> Outcome:
        """Calls `work(trainer, extra)`, with random numbers that follow the step and `key`."""
        with coordinator.current().shield():  # Unpickling sets up Accelerate's global state.
            self._follow(net, brief)
        trainer, unpatch = self._trainer, list[patches.Patch]()
        own, journal = vars(trainer), Journal(trainer, brief.deferred)
        hidden = [Edit(0, name, own.get(name, ABSENT)) for name in (*brief.deferred, "log")]
        own.update(journal.given, log=journal.log)
        changes, flags = None, [each.requires_grad for each in self._hosted]
        try:
            with coordinator.current().shield():
                patches.apply(self._patches, unpatch)
            with (
                _seeded(
                    f"{trainer.args.seed} {trainer.state.global_step} {key}", self._hosted[0].device
                ),
                journal.kept(),
            ):
                value = work(trainer, self._extra)
            watch.apply([trainer], hidden)
            changes = self._changes()
            edits = leftovers.to_carry(self._nodes, changes + self._frozen_since(flags), may_change)
            return Outcome(value, *self._pickled(journal, edits))
        finally:
            with coordinator.current().shield():
                patches.apply(unpatch, [])
                watch.apply([trainer], hidden)
                self._undo(self._changes() if changes is None else changes)

    def _follow(self, net: nn.Module, brief: Brief) -> None:
        is_sound, self._is_sound = self._is_sound, False
        device, hosted = server.device_of(net), server.tensors_of(net)
        if brief.arithmetic != self._arithmetic:
            brief.arithmetic.adopt(device)
            self._arithmetic = brief.arithmetic
        RemovableHandle.next_id = max(RemovableHandle.next_id, brief.next_hook)
        if not (is_sound and watch.are_identical(hosted, self._hosted)):
            self._load(device, hosted)
        if brief.number != self._number:
            watch.apply(self._base, self._unedit)
            self._watch.mark(self._unedit)
            loaded, added = pickling.loads(brief.packed, self._base, device)
            edits, self._patches, self._extra = loaded
            self._unedit = [each._replace(value=self._watch.marked(each)) for each in edits]
            watch.apply(self._base, edits)
            self._watch.mark(edits)
            self._nodes, self._number = [*self._base, *added], brief.number
            self._watch_of_added = Watch(added, first=len(self._base))

    def _load(self, device: torch.device, hosted: list[Tensor]) -> None:
        for own in map(vars, hosted):  # Moving a quantized weight leaves its scales behind.
            own.update({key: each.to(device) for key, each in own.items() if type(each) is Tensor})
        (self._trainer, *_), self._base = pickling.loads(self._packed, (), device, hosted)
        self._known = {id(each): at for at, each in enumerate(self._base)}
        self._watch, self._hosted = Watch(self._base, {*map(id, hosted)}), hosted
        self._number, self._unedit = -1, []

    def _changes(self) -> list[tuple[Edit, Any]]:
        return self._watch.changes() + self._watch_of_added.changes()

    def _frozen_since(self, flags: list[bool]) -> list[tuple[Edit, Any]]:
        """The changes to `requires_grad`. The end of the block undoes those."""
        return [
            (Edit(self._known[id(each)], "requires_grad", not was), was)
            for each, was in zip(self._hosted, flags, strict=True)
            if each.requires_grad != was and torch.is_grad_enabled() and id(each) in self._known
        ]

    def _undo(self, changes: list[tuple[Edit, Any]]) -> None:
        if all(watch.can_apply(self._nodes[each.node], each) for each, _ in changes):
            undone = [each._replace(value=was) for each, was in changes]
            watch.apply(self._nodes, undone)
            for each in (self._watch, self._watch_of_added):
                each.mark(undone)
                each.settle()
            self._is_sound = True

    def _pickled(
        self, journal: Journal, edits: leftovers.Carried | None
    ) -> tuple[list[Packed], Packed | None]:
        added = enumerate([*self._nodes[len(self._base) :], *journal.results], len(self._base))
        known = ChainMap({id(each): at for at, each in added}, self._known)

        def pickled(value: Any) -> Packed:
            packed, _ = pickling.dumps(value, known)
            leftovers.refuse_parameters(packed)
            return pickling.detached(packed)

        return [*map(pickled, journal.operations)], pickled(edits) if edits else None


class _Discarded(Exception):
    """It ends a block so that nothing is sent."""


def train(model: Model[Any], copy: TrainerCopy, batches: Any) -> Outcome | None:
    """An epoch's last step may have no batch for this rank."""
    if (job := batches.get(coordinator.current().rank)) is None:
        return None
    return _train(model, copy, job, is_rehearsal=False)


def rehearse(model: Model[Any], copy: TrainerCopy, job: tuple[bytes, bytes]) -> Outcome:
    """Run a batch only to see what it does to the trainer."""
    return _train(model, copy, job, is_rehearsal=True)


def _train(
    model: Model[Any], copy: TrainerCopy, job: tuple[bytes, bytes], *, is_rehearsal: bool
) -> Outcome:
    brief, (turn, inputs) = map(pickle.loads, job)
    with suppress(_Discarded), _strictly(model.step) as net:
        work = partial(_training_step, turn, inputs)
        outcome = copy.run(net, brief, f"rank {turn.rank}", turn.may_change, work)
        if is_rehearsal or all(each.grad is None for each in net.parameters()):
            raise _Discarded
    return outcome


def _training_step(turn: Turn, inputs: Any, trainer: Any, items: Any) -> Tensor:
    trainer.accelerator.sync_gradients = turn.is_last
    with _without_gradients(trainer) if turn.rank else nullcontext():
        loss: Tensor = trainer.training_step(trainer.model_wrapped, inputs, items)
    return loss.detach().cpu()


def predict(
    batch: tuple[int, Any], model: Model[Any], copy: TrainerCopy, brief: Brief
) -> Outcome | OutOfTurn:
    try:
        with _strictly(model.evaluate) as net:
            work = partial(_prediction_step, batch[1])
            return copy.run(net, brief, f"batch {batch[0]}", True, work)
    except OutOfTurn as error:  # Raised, it would cancel the user's other closures.
        return error


def _prediction_step(inputs: Any, trainer: Any, options: tuple[Any, ...]) -> Any:
    loss_only, ignore_keys, preprocess = options
    model = trainer.model if trainer.is_in_train else trainer.model_wrapped
    loss, logits, labels = trainer.prediction_step(
        model, inputs, loss_only, ignore_keys=ignore_keys
    )
    if preprocess is not None and logits is not None:
        logits = preprocess(logits, labels)
    return send_to_device((loss, logits, labels), "cpu")


@contextmanager
def _strictly(block: Callable[..., Any]) -> Iterator[nn.Module]:
    """A block that may not change a parameter, with advice that suits a Trainer's user."""
    is_done = False
    try:
        with block(strict=True) as net:
            yield net
            is_done = True
    except ValueError as error:
        if not is_done:
            raise
        raise ValueError(
            "a batch has changed a parameter, which no other batch or step would see. Change it in "
            "a callback's `on_step_end`, or in a step hook of the optimizer."
        ) from error


class _NoGradients(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, _: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if function == _GET_GRADIENT and isinstance(args[0], nn.Parameter):
            raise ValueError(
                "`training_step` uses a parameter's `grad`, which on a worker lacks the step's "
                "other batches. Use a step hook of the optimizer, which sees their sum, or set "
                "`gradient_accumulation_steps=1`."
            )
        return function(*args, **kwargs or {})


_GET_GRADIENT = vars(torch._C.TensorBase)["grad"].__get__  # noqa: SLF001


def _without_gradients(trainer: Any) -> AbstractContextManager[Any]:
    """The libraries' own steps are known to leave gradients alone, and need no such watch."""
    is_known = pickling.is_installed(getattr(trainer.training_step, "__module__", ""))
    return nullcontext() if is_known else _NoGradients()


@contextmanager
def _seeded(key: str, device: torch.device) -> Iterator[None]:
    """The coordinator's own seeds follow its count of steps, which a resumed Trainer does not."""
    with generators.kept():
        generators.seed(random.Random(key).getrandbits(32), device)
        yield
