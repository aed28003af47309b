"""The `with` blocks in which a closure borrows its worker's copy of the module."""

import inspect
import operator
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from workers.arenas.flats import buckets, size_of
from workers.arenas.memory import HOST, new_id
from workers.common.remote.hosted import Call, HostedShards
from workers.common.values.generators import seed_torch
from workers.common.values.nests import Gathered
from workers.torch.norms import squared_norms
from workers.torch.tensors import Bundle
from workers.torch.worker.gradients import BucketStream, are_dense
from workers.torch.worker.parameters import Delivery
from workers.torch.worker.tables import LazyTable
from workers.torch.worker.working_copy import WorkingCopy
from workers.wire.protocol.worker import Rerun
from workers.worker.attempts import Draft
from workers.worker.context import current, has_run_out, micro_batch, warn

T = TypeVar("T")
Kind = Literal["step", "local steps", "evaluate"]
# Work that yields calls to the servers and is sent their results, so it can block or be awaited.
Calling = Generator[list[Call], list[Any], T]

# After this many blocks in a row that changed the gradients which they had streamed, a worker
# streams no more.
MAX_WASTED_STREAMS = 3
MIN_LEASED_BYTES = 64 * 1024  # From the host's memory, a smaller flat is quicker to send.

_DROPPED = (
    "a block has changed {!r} of {!r}, and that lasts only until the block ends. Keep what should "
    "last in a persistent buffer, or change it in a hook of the optimizer or in `model.call`."
)
_VARYING = (
    "{} has no deterministic kernel, so the weights of {!r} may differ from run to run. Avoid "
    "that operation, or host the model with `deterministic=False`."
)


class ModelBlock:
    """Reads the weights on the way in, and writes on the way out unless it raises or evaluates.

    The end of a shard does not count as raising, or the shard's last records would be lost.
    """

    def __init__(
        self,
        shards: HostedShards,
        copy: WorkingCopy,
        kind: Kind,
        weight: float,
        differentiable: bool,
        is_strict: bool,
    ) -> None:
        self._name = shards.remotes[0].name
        if copy.blueprint.is_frozen and kind != "evaluate":
            raise RuntimeError(
                f"{self._name!r} was hosted with `optimizer=None`, so it cannot be trained. Use "
                "`evaluate()`, or give it an optimizer."
            )
        self._differentiable = differentiable
        self._is_strict = is_strict
        self._shards = shards
        self._copy = copy
        self._kind = kind
        self._weight = weight
        self._loan = ExitStack()
        self._stream: BucketStream | None = None

    def __enter__(self) -> nn.Module:
        return self._run(self._enter(with_tables=self._kind == "local steps"))

    def __exit__(self, kind: object, error: BaseException | None, *_: object) -> None:
        self._run(self._exit(error))

    async def __aenter__(self) -> nn.Module:
        # A layer's hook cannot await the rows that it needs, so the tables come whole.
        return await self._await(self._enter(with_tables=True))

    async def __aexit__(self, kind: object, error: BaseException | None, *_: object) -> None:
        await self._await(self._exit(error))

    def _run(self, work: Calling[T]) -> T:
        results: Any = None
        try:
            while not inspect.iscoroutine(results := self._shards.call(work.send(results), list)):
                pass
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        results.close()
        raise TypeError("in an `async def` closure, enter this block with `async with`")

    async def _await(self, work: Calling[T]) -> T:
        results: Any = None
        try:
            while True:
                results = self._shards.call(work.send(results), list)
                results = await results
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]

    # On the way in

    def _enter(self, with_tables: bool) -> Calling[nn.Module]:
        copy, context, self._step = self._copy, current(), micro_batch()
        if copy.borrower is context:
            raise RuntimeError(
                "this model is already in a `with` block, and a worker has only one copy of it; "
                "end that block first"
            )
        may_map = self._step is not None and self._step.may_map
        access = Delivery.MAP if may_map else Delivery.COPY
        access = Delivery.FETCH if self._kind == "local steps" else access
        with _loading():
            for name in copy.begin(access, with_tables, self._step.round if self._step else None)[
                :1
            ]:
                warn(_DROPPED.format(name, self._name))
        yield from self._pull()
        if self._step and any(each.is_mapped for each in copy.shards):
            self._step.note_mapped()
        if self._is_worth_streaming():
            (draft,) = yield from self._drafts()
            if draft and draft.ticket and not draft.is_written:
                draft.flat.origin = new_id()
                self._stream = BucketStream(copy.writer(0).places, partial(self._send_ahead, draft))
        with ExitStack() as loan:
            loan.enter_context(self._lent())
            self._loan = loan.pop_all()
        return copy.module

    def _pull(self) -> Calling[None]:
        copy = self._copy
        while True:
            with _loading():
                if not (wishes := copy.wishes()) and copy.load(self._is_strict):
                    return
            if wishes:
                answers = yield [self._call(at, "pull", wish) for at, wish in wishes.items()]
                with _loading():
                    for at, answer in zip(wishes, answers, strict=True):
                        copy.shards[at].receive(answer)

    @contextmanager
    def _lent(self) -> Iterator[None]:
        copy, context, is_training = self._copy, current(), self._kind != "evaluate"
        with ExitStack() as stack:
            stack.callback(setattr, copy, "borrower", None)
            copy.borrower = context
            if not is_training:
                copy.module.eval()
            if self._differentiable:
                copy.module.requires_grad_(False)
            stack.enter_context(torch.set_grad_enabled(is_training or self._differentiable))
            # Workers are forks of one process, and would otherwise all drop out the same units.
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            seed = int(context.rng.spawn(1)[0].integers(2**63))
            is_usual = copy.blueprint.device.type in ("cpu", "cuda")
            seed_torch(torch, seed) if is_usual else torch.manual_seed(seed)
            if copy.determinism is not None:
                stack.enter_context(copy.determinism.enforced(self._step is not None))
            for name, layer in copy.layout.tables.items():
                if copy.shards[copy.layout.shard_of[name]].is_lazy(name):
                    stack.enter_context(LazyTable(layer, partial(self._rows, name)).watching())
            if self._stream is not None:
                stack.enter_context(self._stream.hooked(copy.layout.parameters))
            yield

    def _is_worth_streaming(self) -> bool:
        copy, handle = self._copy, self._shards.remotes[0].handle
        is_wanted = self._kind == "step" and self._weight and self._step
        if not (is_wanted and self._step and self._step.streams(handle)):
            return False
        is_large = len(buckets(copy.writer(0).places.form)) > 1
        is_near = copy.shards[0].is_near and copy.shards[0].device is not None
        return is_large and is_near and copy.wasted_streams < MAX_WASTED_STREAMS

    def _send_ahead(self, draft: Draft, gradients: dict[int, Tensor], full: list[int]) -> None:
        assert self._step is not None
        with self._step.writing(f"this block of {self._name!r}"):
            self._copy.writer(0).copy(draft, gradients, self._weight)
            self._step.announce(self._contribution(0, None), draft, full)

    def _rows(self, name: str, rows: Tensor | None) -> Tensor:
        call = self._call(self._copy.layout.shard_of[name], "rows", name, rows)
        found: Tensor = self._shards.call([call], operator.itemgetter(0))
        return found

    # On the way out

    def _exit(self, error: BaseException | None) -> Calling[None]:
        self._loan.close()
        copy, kind = self._copy, self._kind
        if error is not None and not has_run_out(error):
            if self._step and copy.determinism and (refused := copy.determinism.relax_for(error)):
                warn(_VARYING.format(refused, self._name))
                self._step.run_again(Rerun.RELAXED)
            return
        # The lease comes first, as a GPU is still busy with the backward pass.
        is_contributing = self._step and self._weight and kind != "evaluate"
        drafts = (yield from self._drafts()) if is_contributing else []
        with _loading():
            dropped = copy.dropped(training=kind != "evaluate", keeps_trained=kind == "local steps")
        if dropped and self._is_strict:
            raise ValueError(_DROPPED.format(dropped[0], self._name))
        if dropped:
            warn(_DROPPED.format(dropped[0], self._name))
        if kind != "evaluate":
            gradients = copy.differences() if kind == "local steps" else copy.gradients()
            if not gradients and error is None:
                raise RuntimeError(
                    "the step left no gradient. Call `backward()` inside the `with` block, or use "
                    "`model.evaluate()` where nothing is to be learnt."
                )
            has_trained = (
                kind == "step" or error is None or any(map(Tensor.any, gradients.values()))
            )
            if gradients and has_trained:
                yield from self._write(gradients, drafts)
        for shard in copy.shards:
            if self._step and shard.is_mapped and shard.device:
                shard.device.wait()
                if not shard.is_current:
                    self._step.run_again(Rerun.OVERLAPPED)

    def _write(self, gradients: dict[str, Tensor], drafts: list[Draft | None]) -> Calling[None]:
        copy, weight = self._copy, self._weight
        measured = {} if self._step else {"squares": squared_norms(gradients)}
        for shard, draft in enumerate(drafts):
            if self._step and draft:
                with self._step.writing(f"this block of {self._name!r}"), torch.no_grad():
                    self._write_flat(shard, draft, gradients)
        # A batch that counts for nothing may be full of NaNs.
        counts = weight or not self._step
        changes = [copy.buffer_changes()] if counts and copy.layout.buffers.places else []
        # All contributions to a step must have one structure, so it is every name or none.
        gradients = gradients if counts else {}
        rest = Bundle({at: it.coalesce() if it.is_sparse else it for at, it in gradients.items()})
        rest, calls = rest.to("cpu") if rest else rest, []
        for shard, own in enumerate(copy.shards):
            others = (
                None
                if rest.keys().isdisjoint(own.names)
                else {it: rest.get(it) for it in own.names}
            )
            others = others if self._step or others is None else Bundle(others)
            update = {"gradients": others, "buffers": Gathered([] if shard else changes)}
            calls.append(self._contribution(shard, update | measured))
        yield calls

    def _write_flat(self, shard: int, draft: Draft, gradients: dict[str, Tensor]) -> None:
        """What goes in the flat is taken out of `gradients`."""
        copy, origin = self._copy, draft.flat.origin
        names = (writer := copy.writer(shard)).places.names
        dense: list[Tensor | None] = [gradients.pop(name, None) for name in names]
        for at in [] if are_dense(dense) else range(len(names)):
            if (each := dense[at]) is not None and not are_dense([each]):
                gradients[names[at]], dense[at] = each, None
        writer.write(draft, dense, self._weight, self._stream.streamed if self._stream else set())
        if self._stream and self._stream.streamed:
            copy.wasted_streams = 0 if draft.flat.origin == origin else copy.wasted_streams + 1

    def _drafts(self) -> Calling[list[Draft | None]]:
        """The attempt's flat for each shard that has dense gradients. It leases those it lacks."""
        assert self._step is not None
        copy, step, leases = self._copy, self._step, {}
        writers = [copy.writer(shard) for shard in range(len(copy.shards))]
        kept = [step.drafts(self._contribution(shard, None)) for shard in range(len(writers))]
        lacking = [
            at
            for at, it in enumerate(writers)
            if it.places.names and it.places.form not in kept[at]
        ]
        for shard in lacking:
            own, size = copy.shards[shard], size_of(writers[shard].places.form)
            if own.is_near and (own.device is not HOST or size >= MIN_LEASED_BYTES):
                wish = step.worker, writers[shard].places.form, own.device and own.device.name
                leases[shard] = self._call(shard, "lease", *wish, writers[shard].mapped)
        grants = dict(zip(leases, (yield [*leases.values()]) if leases else [], strict=True))
        with _loading():
            for shard in lacking:
                kept[shard][writers[shard].places.form] = writers[shard].draft(grants.get(shard))
        return [own.get(writer.places.form) for own, writer in zip(kept, writers, strict=True)]

    def _contribution(self, shard: int, update: object) -> Call:
        method = self._copy.blueprint.method
        return Call(self._shards.remotes[shard], method, ((update,), {}), self._weight)

    def _call(self, shard: int, method: str, *arguments: object) -> Call:
        return Call(
            self._shards.remotes[shard], method, (arguments, {}), is_seeded=method == "pull"
        )


@contextmanager
def _loading() -> Iterator[None]:
    """Half a load would pass for a whole one in the next closure, so a cancel waits for it."""
    with current().shield(), torch.inference_mode(False), torch.no_grad():
        yield
