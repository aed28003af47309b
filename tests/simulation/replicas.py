"""One seed's run with replicated objects, while hosts are lost, frozen, cut off and added.

No closure gives the same result twice. So the weights are right only if every replica has applied
exactly the attempts whose values the loop has yielded, once each.
"""

import itertools
import math
import random
import tempfile
import time
import warnings
from collections import Counter
from contextlib import ExitStack, aclosing
from functools import partial
from importlib.util import find_spec
from unittest import mock

import numpy as np
import trio
import trio.testing

import coordinator
from coordinator.testing import SimulatedCluster
from coordinator.testing.faults import ALL_FAULTS
from tests.simulation.referee import Broken
from tests.simulation.training import Spoiled, in_tree_order

HEARTBEAT_TIMEOUT, SERVER_TIMEOUT, PATIENCE = 0.1, 0.5, 60  # These are virtual seconds.
SILENCE = 5  # This is far longer than any fault that leaves the run nothing to say.
NETWORK_FAULTS = ("outage", "cut", "one-way cut", "wall")
POINTS = (
    *("start", "write", "written", "finish", "accept"),
    *("map", "backward", "stream", "filled"),  # A slot is leased, half written, and written whole.
    *("reduce", "fetch", "apply", "applied", "share", "copy", "capture"),
)
EVENTS = {"host_lost", "replica_caught_up", "replica_differed", "replicas_lost", "server_moved"}
EVENTS |= {"host_suspected", "host_trusted", "backup_queued", "micro_batch_skipped", "hosts_cut"}
START = 0, tuple(each / 64 for each in range(48))
HAS_TORCH = find_spec("torch") is not None

program = None  # Closures and hosted methods run in this process, and find their run here.


class Weights:
    def __init__(self):
        self.steps, self.values, self.drift = START[0], np.array(START[1]), 0

    @coordinator.read_only
    def read(self):
        return self.steps, tuple(self.values.tolist())

    @coordinator.accumulated(op="sum")
    def apply(self, total):
        self.steps, self.values = self.steps + 1, _applied(self.values, total["gradient"])
        self.drift += program.drifts_here()

    def shift(self, by):
        self.values = self.values + by
        return by


def _applied(values, gradient):
    return (values + 1e6 * gradient) % 1  # This magnifies the last bits.


def micro_batch(models, data):
    with ExitStack() as blocks:
        if program.has_modules:
            models = [blocks.enter_context(each.step()) for each in models]
        record, states = next(data), [model.read() for model in models]
        gradient = (np.array(states[0][1]) + 1) / (
            record + 2 + program.is_noisy * program.noise.random()
        )
        for model in models:
            model.apply({"gradient": gradient})
    coordinator.testing.point("filled")
    time.sleep(program.noise.choice([0, 0, 0.002, 0.02]))
    if record in program.spoiled:
        raise Spoiled
    if record in program.endless:
        time.sleep(PATIENCE)
    return record, states, gradient


def simulate(seed):
    """Run a seed and return its `Program`, or raise `Broken` with the run's history."""
    global program
    program = ran = Program(seed)
    try:
        with (
            warnings.catch_warnings(record=True) as ran.warnings,
            mock.patch("os.fsync"),
            mock.patch("workers.steps.exchange.MIN_CHUNK_BYTES", 1),
            mock.patch("workers.server.flows.THREADS", ran.threads),
            mock.patch("coordinator.core.steps.paces.LATE_SECONDS", 0.002),
            # A poll as slow as a suspicion would end every stall, and hide it from the referee.
            mock.patch("workers.supervisor.loop.QUIET_POLL_SECONDS", 0.02),
            tempfile.TemporaryDirectory() as ran.folder,
            ExitStack() as patches,
        ):
            if ran.has_modules:
                patches.enter_context(mock.patch("workers.arenas.flats.MIN_BUCKET_BYTES", 128))
                patches.enter_context(mock.patch("workers.torch.worker.blocks.MIN_LEASED_BYTES", 0))
            warnings.simplefilter("always")
            trio.run(ran.run, clock=trio.testing.MockClock(autojump_threshold=0))
    except Exception as error:
        cause = error
        while isinstance(cause, ExceptionGroup):
            cause = cause.exceptions[0]
        broken = Broken(f"seed {seed}: {cause!r}")
        broken.add_note("\n".join(ran.history[-100:]))
        raise broken from error
    finally:
        program = None
    return ran


def require(condition, complaint):
    if not condition:
        raise Broken(complaint)


class Program:
    def __init__(self, seed):
        self.random = chance = random.Random(f"replicas {seed}")
        self.noise = random.Random(f"noise {seed}")
        self.counts = Counter()
        is_large = chance.random() < 0.1  # Most faults need few hosts, and those are quick to run.
        self._hosts = chance.randint(2, 6 if is_large else 3)
        self._workers = chance.randint(1, 6 if is_large else 3)
        self._cluster = SimulatedCluster(seed, hosts=self._hosts, server_host=False)
        self._spares_nothing = chance.random() < 0.2  # If so, a checkpoint must bring it back.
        self._saves = self._spares_nothing or chance.random() < 0.25
        self._accumulate = chance.randint(1, 7 if is_large else 3)
        self._stop = chance.randint(2, 8 if is_large else 3)
        self._kinds = chance.choice([[True], [True], [True, True], [True, False]])
        # A single server keeps a rank's first contribution, so every attempt must be alike.
        self.is_noisy = all(self._kinds)
        self._staleness = chance.choice([0, 0, 0, 1, 2]) * self.is_noisy
        self._drifts_at = chance.choice([None, None, chance.randint(1, 6)])
        self.spoiled, self.endless = (
            chance.sample(range(self._accumulate * self._stop), chance.choice([0, 0, 0, 1, 2]))
            for _ in range(2)
        )
        self._finishes = chance.random() < 0.25  # If so, the body ends the loop, and not `stop`.
        self.has_modules = chance.random() < 0.6 and HAS_TORCH
        self.threads = chance.choice([1, 1, 2])
        # A single server is lost with its host, so only replicas are promised to outlast these.
        self._has_bad_network = chance.random() < 0.4 and all(self._kinds)
        self._is_calm = False
        self._doomed = []  # The current replicas that the core has given up while they lived.

    @property
    def history(self):
        return self._cluster.history

    def drifts_here(self):
        """One replica applies one step a little wrongly."""
        self.counts["applied"] += 1
        return self.counts["applied"] == self._drifts_at

    async def run(self):
        async with coordinator.open_coordinator(
            self._workers,
            cluster=self._cluster,
            grace=0.03,
            heartbeat_timeout=HEARTBEAT_TIMEOUT,
            server_timeout=SERVER_TIMEOUT,
            server_grace=0.05 if self._spares_nothing else 5.0,
            start_timeout=10,
            top=False,
        ) as self.c:
            models = [await self._host(each) for each in self._kinds]
            self._handle = min(self.c._session.core._replicas.objects)
            with self._watch_last_copy(), trio.move_on_after(PATIENCE) as patience:
                async with trio.open_nursery() as self._tasks:
                    self._tasks.start_soon(self._listen_for_stalls)
                    await self._train(models)
                    self._tasks.cancel_scope.cancel()
                self._is_calm = True
                if not (self._spares_nothing or self._has_lost_to_a_drift()):
                    await self._check_calm(models[0])
            require(not patience.cancelled_caught, f"no progress: {self.c.statistics()}")
        require(not self._doomed, f"the state was lost while a current replica {self._doomed}")
        for line in self.history:
            self.counts.update(set(line.split()[1:2]) & EVENTS)

    async def _host(self, replicated):
        if not self.has_modules:
            return await self.c.host(Weights, replicated=replicated)
        from tests.simulation import modules

        return await modules.host(self.c, replicated)

    async def _train(self, models):
        c, chance = self.c, self.random
        shards = self._accumulate  # So each rank has a shard of its own.
        self._data = data = c.dataset(lambda shard: range(shard.index, 1000, shards), shards=shards)
        loop = c.steps(
            *(micro_batch, [each.model if self.has_modules else each for each in models], data),
            accumulate=self._accumulate,
            stop=None if self._finishes else self._stop,
            skip=[Spoiled] * bool(self.spoiled) + [coordinator.ClosureTimeout] * bool(self.endless),
            timeout=0.15 if self.endless else None,
            max_staleness=self._staleness,
            backups=chance.choice([True, True, None, False]),
            checkpoints=c.checkpoints(self.folder) if self._saves else None,
            save_seconds=chance.choice([0, 0.02, 60]),
            retries=1000,
        )
        # For each step, the state after it, and then after the loop's body.
        self._states = states = [[START]]
        progress = c.state(last=0)
        try:
            async with aclosing(loop):
                async for step in loop:
                    if not self.counts["step"]:
                        self._tasks.start_soon(self._storm)
                    self._follow(step, states)
                    require(progress.last == step.number - 1, f"step {step.number} met {progress}")
                    progress.last = step.number
                    if self._finishes and step.number == self._stop:
                        step.finish()
                    if not self._spares_nothing:
                        self._check_agreement()
                        await self._meddle(models, states[-1])
        except coordinator.ServerLost as error:
            require(
                (self._spares_nothing and await self._cannot_go_back(error))
                or self._has_lost_to_a_drift(),
                f"it met {error!r}",
            )
        else:
            require(len(states) == self._stop + 1, f"the loop ended after step {len(states) - 1}")

    async def _cannot_go_back(self, error):
        """The loop restores only so often in a row, and only once it has written a checkpoint."""
        notes = str(getattr(error, "__notes__", ""))
        if "first save" not in notes:
            return "with no newer checkpoint" in notes
        return not await self.c.checkpoints(self.folder).list()

    def _follow(self, step, states):
        number = step.number
        may_go_back = number < len(states) and (self._spares_nothing or self._has_lost_to_a_drift())
        require(number == len(states) or may_go_back, f"step {number} came out of turn")
        self.counts.update(step=1, rollback=may_go_back)
        del states[number:]
        records = range((number - 1) * self._accumulate, number * self._accumulate)
        self._check_skips(step, records)
        kept = [each for rank, each in enumerate(records) if rank not in step.skipped]
        require([each[0] for each in step.values] == kept, f"it read {step.values}")
        allowed = [each for own in states[-1 - self._staleness :] for each in own]
        for state in (each for _, own, _ in step.values for each in own):
            is_allowed = state in allowed if self._staleness else state == states[-1][-1]
            require(is_allowed, f"step {number} read the weights {state}")
        gradients = {record: gradient for record, _, gradient in step.values}
        steps, values = states[-1][-1]
        if (total := in_tree_order([*map(gradients.get, records)])) is not None:
            steps, values = steps + 1, tuple(_applied(np.array(values), total).tolist())
        states.append([(steps, values)])

    def _check_skips(self, step, records):
        """With a `timeout`, a freeze can have any micro-batch skipped."""
        for rank, record in enumerate(records):
            is_bad, error = record in self.spoiled + self.endless, step.skipped.get(rank)
            is_late = isinstance(error, coordinator.ClosureTimeout)
            require(is_late or is_bad == (error is not None), f"record {record} met {error!r}")

    async def _meddle(self, models, states):
        """The loop's body reads and writes, while the faults go on."""
        chance = self.random
        if chance.random() < 0.3:
            await trio.sleep(chance.expovariate(1 / 0.02))
        if chance.random() < 0.3:
            for model in models:
                require(await model.shift(0.25) == 0.25, "a write gave the wrong result")
            states.append((states[-1][0], tuple(each + 0.25 for each in states[-1][1])))
        if chance.random() < 0.3:
            found = await chance.choice(models).read()
            require(found == states[-1], f"the weights are {found}, and not {states[-1]}")

    def _check_agreement(self):
        """This looks inside every replica that counts, and has got to the end of the log.

        A suspected host's checksums may still be on their way, and a drift cannot be told before.
        """
        log = self.c._session.core._replicas._log
        servers = [each._process.server for each in self._cluster.replicas]
        servers = [each for each in servers if each._replica._applied == log.last]
        found = [each._objects.by_handle[self._handle] for each in servers]
        found = [each._shard.module if self.has_modules else each for each in found]
        for state in (each.read() for each in found):
            require(state == self._states[-1][-1], f"a current replica has the weights {state}")
        children = self._cluster._simulation.network.children
        unchecked = [children.get(each.server.id) for each in log._unchecked]
        unchecked = [each.server for each in unchecked if each is not None]
        drifts = {
            int(it.drift) for at, it in zip(servers, found, strict=True) if at not in unchecked
        }
        require(len(drifts) <= 1, "the replicas differ in silence")
        self.counts["compared"] += len(found)

    async def _check_calm(self, model):
        """Once the faults are over, every host comes to have a replica."""
        cluster = self._cluster
        for host in cluster.hosts:
            host.heal()
        cluster.heal_network()
        living = len(cluster.hosts) - self.counts["gone for good"]
        log = self.c._session.core._replicas._log
        while len(cluster.replicas) < living - self._count("replica_given_up") or log._unchecked:
            await trio.sleep(0.01)
        if self._has_lost_to_a_drift():  # A host counts as lost some time after it has gone.
            try:
                found = await model.read()
            except coordinator.ServerLost:
                self.counts["lost after the loop"] += 1
            else:
                raise Broken(f"weights that were lost read as {found}")
        else:
            self._check_agreement()
        has_warned = any("differed" in str(each.message) for each in self.warnings)
        require(has_warned == bool(self._count("replica_differed")), "a dissent was not told")
        has_drifted = self._drifts_at is not None and self.counts["applied"] >= self._drifts_at
        require(has_drifted or not has_warned, "replicas that agreed were said to differ")

    def _has_lost_to_a_drift(self):
        """The spared replica has differed, and the last one that stood was lost before any copy."""
        events = [line.split()[1] for line in self.history]
        events = [
            each
            for each in events
            if each in ("replica_differed", "replica_caught_up", "replicas_lost")
        ]
        return ("replica_differed", "replicas_lost") in itertools.pairwise(events)

    def _count(self, event):
        return sum(f" {event} " in line for line in self.history)

    def _watch_last_copy(self):
        """Only a checkpoint that is ready, or a differing state, excuses giving that up alive."""

        def lose(server, cause):
            current = [each.server for each in members.all if each.is_current]
            process = self._cluster._simulation.network.children.get(server.id)
            is_excused = any(each in cause for each in ("checkpoint", "differed", "a restore"))
            is_last = current == [server] and core._replicas.objects
            if is_last and process is not None and not is_excused:
                self._doomed.append(cause)
            really_lose(server, cause)

        core = self.c._session.core
        members, really_lose = core._replicas.members, core._servers.lose
        return mock.patch.object(core._servers, "lose", lose)

    async def _listen_for_stalls(self):
        """While no step is made, the user must be warned."""
        while True:
            before = self.counts["step"], len(self.warnings), self._count("warning")
            await trio.sleep(SILENCE)
            after = self.counts["step"], len(self.warnings), self._count("warning")
            require(after != before, f"the run stalled in silence: {self.c.statistics()}")

    # Faults

    async def _spoil_network(self):
        chance, cluster = self.random, self._cluster
        for _ in range(chance.randint(1, 3)):
            seconds = HEARTBEAT_TIMEOUT * chance.choice([0.2, 0.8, 3, 12])
            one, other = chance.sample(cluster.hosts, 2)
            lasting = chance.choice([seconds, math.inf])
            match kind := chance.choice(NETWORK_FAULTS):
                case "outage":
                    cluster.outage(seconds, everywhere=chance.random() < 0.5)
                case "cut" | "one-way cut":
                    cluster.cut(one, other, lasting, both_ways=kind == "cut")
                case "wall":
                    cluster.wall(one, lasting)
            self.counts[kind] += 1
            await trio.sleep(chance.uniform(0, 2 * seconds))

    async def _storm(self):
        chance, cluster = self.random, self._cluster
        if self._has_bad_network:
            # Chaos spares one replica, which a cut may rightly drop. So the two meet only where
            # the state may be lost.
            self._tasks.start_soon(self._spoil_network)
            if not self._spares_nothing:
                return
        for _ in range(chance.randint(1, 6)):
            cluster.at(
                point := chance.choice(POINTS),
                partial(self._strike, point),
                nth=chance.randint(1, 3),
            )
        if not all(self._kinds) and chance.random() < 0.5:
            cluster.server(0).host.evict()  # With notice, its objects move and no step is lost.
        faults = chance.sample(ALL_FAULTS, chance.randint(1, len(ALL_FAULTS)))
        every = chance.choice([0.01, 0.05, 0.3])
        with cluster.chaos(every, faults=faults, servers=self._spares_nothing):
            await trio.sleep(chance.uniform(0.05, 0.6))

    def _strike(self, point, process):
        if self._is_calm:
            return
        chance, cluster = self.random, self._cluster
        hosts = [*dict.fromkeys(each.host for each in cluster._victims(self._spares_nothing))]
        seconds = chance.uniform(0, 3 * HEARTBEAT_TIMEOUT)
        if chance.random() < 0.15 and len(cluster.hosts) < 7:
            cluster.add_host()
        if process.host not in hosts:
            return
        self.counts.update(["struck", f"struck at {point}"])
        match chance.randrange(8):
            case 0:
                process.host.freeze(seconds)
            case 1:
                process.host.cut_off(seconds)
            case 2:
                process.kill()
            case 3:
                process.freeze(3 * seconds)
            case 4:
                for host in hosts:  # It is a wave of preemptions.
                    host.kill(seconds)
            case 5 if len(cluster.hosts) < 7:
                process.host.kill(math.inf)
                self.counts["gone for good"] += 1
                cluster.add_host()
            case _:
                process.host.kill(seconds)
