"""A server's life: answer the coordinator and the workers, on one thread.

Requests wait in a queue, and the connections are read between any two of them. A fence is acted
on as soon as it is read. So it waits for one method at most, however many callers there are.
For the same reason, no request is begun while the server is dialling the coordinator again.

The coordinator's requests take effect in order. So while one of them waits for another server,
those behind it are held back. Only `Reduce` lets them pass, since a later request may replace it.
"""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import cast

from workers.common.machine import gpus
from workers.common.machine.cores import SpareCores, use_threads
from workers.common.waiting.queues import InterruptSafeQueue
from workers.process.arguments import SpawnArguments
from workers.process.inheritance import log_to_stderr
from workers.process.uplink import Uplink
from workers.server.flows import Flows
from workers.server.objects import Objects
from workers.server.peers import Deadlines, Peers, Send
from workers.server.replica import Later, Replica
from workers.server.transfers import Slow
from workers.wire.protocol.base import REPORTS, Message, Reply, Request, Stop
from workers.wire.protocol.replicas import Fetch, Follow, Reduce
from workers.wire.protocol.server import Fence, Fenced, Invoke, Listening, Received, Settled
from workers.wire.protocol.steps import Addend, BucketsReady
from workers.wire.serialization import failures
from workers.wire.transport.link import Link
from workers.wire.transport.poller import Connection

# Between two requests we read at most this often, so a long transfer cannot starve them.
MAX_READS = 64
MIN_CHECK_SECONDS = 0.05


class Server:
    """It has one thread, so no method can be running at the moment when it confirms a fence."""

    def __init__(self, arguments: SpawnArguments) -> None:
        self._arguments = arguments
        cores = SpareCores(arguments.spare_cores)
        self._objects = Objects(cores)
        self._poller = arguments.system.poller()
        self._coordinator = Uplink(
            self._poller, arguments.coordinator_links(), self._on_message, self._broken
        )
        self._deadlines = Deadlines(partial(self._poller.call_soon_with, self._coordinator.send))
        self._peers = Peers(self._poller, arguments.network, arguments.system, self._deadlines)
        self._flows = Flows(self._poller, arguments.network, arguments.system, self._deadlines)
        self._replica = Replica(self._objects, self._peers, self._flows, cores)
        self._is_blocked = False  # Whether a request of the coordinator's waits for another server.
        self._held_back: deque[Request] = deque()
        self._early: list[tuple[Request, Send]] = []  # Workers' requests that must wait for those.
        self._address: str | None = None
        self._is_redialling = False  # This lasts from a break until the coordinator's greeting.
        # It holds at most one exchange for each worker, as a worker waits for its replies.
        self._waiting: deque[tuple[Request, Send]] = deque()
        # After a reset, the coordinator sends again each request whose reply it lacks.
        self._last_request = -1
        self._slow: InterruptSafeQueue[Callable[[], object] | None] | None = None
        self._unreceived: dict[int, Reply] = {}

    def serve(self) -> None:
        poller = self._poller
        self._objects.set_up(self._arguments.server_setup)
        log_to_stderr(self._arguments.log_level)
        while self._coordinator.is_open:
            if self._is_redialling:
                poller.serve(None)
            elif self._has_work():
                for _ in range(MAX_READS):
                    if not poller.serve(0):
                        break
            elif self._objects.has_garbage:
                self._collect_garbage()
            elif not self._arguments.system.spin(poller.serve):
                poller.serve(None)
            if self._has_work() and not self._is_redialling:
                self._answer_next()
        if self._slow is not None:
            self._slow.put(None)
        poller.close()
        self._objects.close()

    def _has_work(self) -> bool:
        return bool(self._waiting or (self._held_back and not self._is_blocked))

    def _answer_next(self) -> None:
        if self._held_back and not self._is_blocked:
            self._answer(self._held_back.popleft(), self._reply)
            return
        request, send = self._waiting.popleft()
        is_coordinators = send == self._reply
        if is_coordinators and self._is_blocked:
            self._held_back.append(request)
        elif not is_coordinators and self._replica.must_wait(request):
            self._early.append((request, send))
        elif type(request) is Fetch:
            self._replica.serve_peer(request, send)
        else:
            self._answer(request, send)

    def _answer(self, request: Request, send: Send) -> None:
        answer: Reply | Slow | Later
        try:
            if self._objects.setup_failure is not None:
                answer = Reply(request.number, failure=self._objects.setup_failure)
            elif type(request) is Invoke:  # This is by far the commonest.
                answer = self._objects.answer(request)
            else:
                answer = self._replica.answer(request) or self._objects.answer(request)
        except Exception as error:
            answer = Reply(request.number, failure=failures.capture(error, "Raised on the server."))
        if isinstance(request, Addend):
            if not isinstance(request, BucketsReady):
                send(answer)
            self._replica.rounds.send_ahead(request)
        elif isinstance(answer, Reply):
            send(answer)
        elif isinstance(answer, Slow):
            self._start_slow_work(answer, send)
        else:
            self._is_blocked = not isinstance(request, Reduce)
            answer(partial(self._end_job, request))

    def _end_job(self, request: Request, reply: Reply) -> None:
        reply.number = request.number
        self._is_blocked &= isinstance(request, Reduce)
        self._reply(reply)

    def _start_slow_work(self, answer: Slow, send: Send) -> None:
        if self._slow is None:
            self._slow = self._arguments.system.queue()
            self._arguments.system.start_thread(partial(self._do_slow_work, self._slow))
        self._slow.put(lambda: self._poller.call_soon(partial(send, cast(Reply, answer.work()))))

    def _do_slow_work(self, jobs: InterruptSafeQueue[Callable[[], object] | None]) -> None:
        while (job := jobs.get()) is not None:
            job()
            del job  # It holds a whole file, and the next may be long in coming.

    def _collect_garbage(self) -> None:
        """An object that refers to itself is freed only by the collector, which counts objects and
        not their bytes. Left alone, it would let a copy of a large model pile up at each restore.
        """
        self._objects.has_garbage = False
        self._arguments.system.collect_garbage()
        gpus.release_cache()

    def _on_message(self, message: Message) -> None:
        match message:
            case Request(number) if number > self._last_request:
                self._last_request = number
                self._waiting.append((message, self._reply))
            case Request(number) if number in self._unreceived:
                self._coordinator.send(self._unreceived[number])
            case Received(below):
                self._unreceived = {n: each for n, each in self._unreceived.items() if n >= below}
            case Settled(closures):
                self._objects.ledger.release(closures)
            case Fence():
                self._fence(message)
            case Stop():
                self._waiting.clear()
                self._held_back.clear()
                self._coordinator.close()

    def _fence(self, fence: Fence) -> None:
        self._objects.fence(fence)
        if fence.threads and self._arguments.is_own_process:
            use_threads(fence.threads)
        if self._address is None:  # No worker gets in before the first fence.
            self._address = self._arguments.network.listen(self._poller, self._admit)
            self._deadlines.cut_seconds = fence.cut_seconds
            self._deadlines.patience = fence.patience
            if self._arguments.network.is_remote:
                self._arguments.system.start_thread(self._keep_checking)
        if fence.is_greeting:
            self._is_redialling = False
            self._coordinator.send(Listening(self._address))
        self._coordinator.send(Fenced(fence.number))

    def _keep_checking(self) -> None:
        while self._coordinator.is_open:
            time.sleep(max(self._deadlines.cut_seconds / REPORTS, MIN_CHECK_SECONDS))
            self._poller.call_soon(self._break_silent)

    def _break_silent(self) -> None:
        self._coordinator.break_if_silent(self._deadlines.cut_seconds)
        self._peers.break_silent()
        self._flows.break_silent()

    def _reply(self, reply: Reply) -> None:
        self._waiting += self._early  # What they wait for may have happened now.
        self._early = []
        if self._arguments.network.is_remote:
            self._unreceived[reply.number] = reply
        self._coordinator.send(reply)

    def _broken(self) -> None:
        # There is no limit here: the supervisor kills this process when it is time to give up.
        arguments = self._arguments
        if arguments.network.is_remote:
            self._is_redialling = True
            self._coordinator.redial(
                arguments.system, partial(arguments.network.dial_twice, arguments.id)
            )
        else:
            self._coordinator.close()

    def _admit(self, link: Link) -> None:
        def receive(message: Message) -> None:
            if isinstance(message, Follow):
                follows.append(message)
                self._poller.call_soon(hand_over)
            elif isinstance(message, Request):
                self._waiting.append((message, connection.send))

        def hand_over() -> None:
            if connection.is_open:
                self._flows.adopt(connection.detach(), follows)

        follows: list[Follow] = []
        connection: Connection = self._poller.attach(link, receive, lambda: None)
