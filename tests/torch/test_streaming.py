"""Gradients that are sent during the backward pass, and sums that travel in bfloat16."""

import contextlib

import pytest

import coordinator
from tests.replicas.test_real import replace_first_hosts, replicas
from tests.support import tcp_bytes, wait_until

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

import coordinator.torch  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

SETTINGS = {"seed": 0, "threads_per_worker": 1, "preload": ["torch._dynamo"]}
WIDTH, LAYERS = 384, 4
GRADIENT_BYTES = 4 * LAYERS * WIDTH**2


def make_net():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))


def adamw(net):
    return torch.optim.AdamW(net.parameters(), weight_decay=0.1)


def backward(net):
    net(torch.randn(4, WIDTH)).square().mean().backward()


def plain(model, change=id, weight=1):
    with model.step(weight) as net:
        backward(net)
        change(net)


def changing(change):
    return lambda model: plain(model, change)


def through_a_buffer_of_numpys(model):
    with model.step() as net:
        net[3].weight.grad = torch.from_numpy(buffer := torch.zeros(WIDTH, WIDTH).numpy().copy())
        backward(net)
        buffer.clip(-1e-4, 1e-4, out=buffer)


def raising_first(model):
    with contextlib.suppress(ZeroDivisionError):
        plain(model, lambda _: 1 / 0)
    if coordinator.current().rank:
        plain(model)


BLOCKS = {
    "plain": plain,
    "weighted": lambda model: plain(model, weight=coordinator.current().rank),
    "second backward": changing(backward),
    "clipped": changing(lambda net: nn.utils.clip_grad_norm_(net.parameters(), 0.01)),
    "through data": changing(lambda net: net[3].weight.grad.data.mul_(2)),
    "through NumPy": changing(lambda net: net[3].weight.grad.numpy().fill(1)),
    "through a buffer of NumPy's": through_a_buffer_of_numpys,
    "replaced": changing(lambda net: setattr(net[3].weight, "grad", -net[3].weight.grad)),
    "removed": changing(lambda net: net[3].zero_grad()),
    "raising first": raising_first,
    "two blocks": lambda model: [plain(model), plain(model)],
}


def train(c, block, run=list, steps=2, **options):
    model = coordinator.torch.host(c, make_net, adamw, name=block, **options)
    run(c.steps(BLOCKS[block], model, accumulate=3, stop=c.global_step + steps))
    return model.state_dict()


def join(start, cluster, host):
    c, hosts = start(2, cluster=cluster, **SETTINGS), [host(), host()]
    c.fetch(c.gang(2, int))
    return c, hosts


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_whatever_a_block_does_to_its_gradients_the_bits_are_one_servers(start, cluster, host):
    calm, (c, _) = start(1, **SETTINGS), join(start, cluster, host)
    assert_equal(
        {block: train(c, block, replicated=True) for block in BLOCKS},
        {block: train(calm, block) for block in BLOCKS},
    )


def test_gradients_cross_the_network_before_the_backward_pass_has_ended(start, cluster, host):
    def micro_batch(model, server, before):
        def wait_for_traffic(_):
            wait_until(lambda: tcp_bytes(server) > before + GRADIENT_BYTES / 4)

        with model.step() as net:
            (hidden := net[0](torch.ones(WIDTH))).register_hook(wait_for_traffic)
            net[1:](hidden).sum().backward()

    c, _ = join(start, cluster, host)
    model = coordinator.torch.host(c, make_net, adamw, replicated=True)
    server, _ = replicas(c)
    assert next(c.steps(micro_batch, model, server, tcp_bytes(server), accumulate=2)).number == 1


@pytest.mark.parametrize(("wire_dtype", "share"), [(None, 1), (torch.bfloat16, 0.5)])
def test_a_host_sends_one_sum_and_its_workers_use_no_network(
    start, cluster, host, wire_dtype, share
):
    c, _ = join(start, cluster, host)
    model = coordinator.torch.host(c, make_net, adamw, replicated=True, wire_dtype=wire_dtype)
    loop, traffic = c.steps(plain, model, accumulate=2, backups=False), []
    pids = [replicas(c)[0], *(each.pid for each in c.statistics().workers)]
    for _ in range(5):
        before = [*map(tcp_bytes, pids)]
        next(loop)
        traffic.append(
            [(tcp_bytes(a) - b) / GRADIENT_BYTES for a, b in zip(pids, before, strict=True)]
        )
    server, *workers = zip(*traffic, strict=True)
    assert sorted(server)[2] == pytest.approx(2 * share, rel=0.1)
    assert max(map(max, workers)) < 0.02


def test_in_bfloat16_the_bits_depend_on_neither_hosts_nor_faults(start, cluster, host):
    options = {"steps": 4, "wire_dtype": torch.bfloat16}
    expected = train(start(1, **SETTINGS), "weighted", **options)
    wide = train(start(1, **SETTINGS), "weighted", steps=4)
    c, hosts = join(start, cluster, host)
    run = lambda loop: replace_first_hosts(c, loop, hosts, host)  # noqa: E731
    assert_equal(train(c, "weighted", run, replicated=True, **options), expected)
    assert 0 < (wide["0.weight"] - expected["0.weight"]).abs().mean() < 1e-4


def test_a_host_with_only_a_server_takes_a_share_of_the_sums(start, cluster, host):
    def run(loop):
        spare = host(workers=0)
        wait_until(lambda: len(replicas(c)) == 3)
        (pid,) = {*replicas(c)} & {each.pid for each in spare.family}
        before, steps = tcp_bytes(pid), len(list(loop))
        # It would receive just one gradient's worth of totals if it added nothing up.
        assert tcp_bytes(pid) - before > 1.5 * steps * GRADIENT_BYTES

    c, _ = join(start, cluster, host)
    assert_equal(train(c, "plain", run, replicated=True), train(start(1, **SETTINGS), "plain"))


def test_other_wire_dtypes_are_refused(c):
    with pytest.raises(ValueError, match=r"`wire_dtype` must be torch\.bfloat16"):
        coordinator.torch.host(c, make_net, adamw, wire_dtype=torch.float16)
