"""Every path that moves tensors to a device and back, on PyTorch's `lazy` one, which any CPU has.

As on a GPU, its tensors cannot be mixed with the host's, and have no memory that NumPy can read.
"""

import pytest

import coordinator
from tests.replicas.test_real import replace_first_hosts

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

import coordinator.torch  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


def start_lazy_device(*_):
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()


SETTINGS = {"seed": 0, "threads_per_worker": 1, "preload": ["torch._dynamo"]}
SETTINGS |= {"setup": start_lazy_device, "server_setup": start_lazy_device}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.trained = nn.Linear(8, 128).requires_grad_(False), nn.Linear(128, 128)
        self.register_buffer("seen", torch.zeros(()))
        self.scale = torch.tensor(1.0)

    def forward(self, x):
        self.seen += self.training
        return self.trained(self.frozen(x)).square().mean() * self.scale.to(x.device)


def batch(device):
    return torch.tensor(coordinator.current().rng.normal(size=(4, 8))).float().to(device)


def step(model, device):
    with model.step(weight=2) as net:
        net(batch(device)).backward()


def local_steps(model, device):
    with model.local_steps() as net:
        net(batch(device)).backward()
        torch.optim.SGD(net.parameters(), lr=0.1).step()


def evaluate(model, device):
    with model.evaluate() as net:
        return net(torch.ones(8, device=device)).cpu()


def edit(net, optimizer):
    net.frozen.bias.add_(1)
    net.scale = torch.tensor(2.0, device=net.seen.device)
    return net.trained.weight.device.type


def train(c, folder, device, home, run=list, **options):
    """It takes each kind of block, and has every kind of state saved and restored."""
    model = coordinator.torch.host(
        c,
        Net,
        lambda net: torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9),
        device=device,
        optimizer_device=home,
        clip_norm=0.1,
        buffers={"seen": "add"},
        **options,
    )
    run(c.steps(step, model, device, accumulate=2, stop=3))
    assert model.call(edit) == home
    (saves := c.checkpoints(folder)).save()
    if not options.get("replicated"):
        c.schedule(step, model, device).fetch()
    saves.restore()
    list(c.steps(local_steps, model, device, accumulate=2, stop=4))
    model.load_state_dict(model.state_dict())
    return model.state_dict(), c.schedule(evaluate, model, device).fetch()


@pytest.mark.parametrize(("device", "home"), [("lazy", "cpu"), ("cpu", "lazy"), ("lazy", "lazy")])
def test_the_weights_are_those_of_the_cpu(start, tmp_path, device, home):
    expected = train(start(1, **SETTINGS), tmp_path / "cpu", "cpu", "cpu")
    torch.testing.assert_close(
        train(start(1, **SETTINGS), tmp_path / "lazy", device, home), expected
    )


def test_replicas_on_a_device_are_copied_and_compared(start, cluster, host, tmp_path):
    expected = train(start(1, **SETTINGS), tmp_path / "one", "lazy", "lazy")
    c, hosts = start(2, cluster=cluster, **SETTINGS), [host(), host()]
    run = lambda loop: replace_first_hosts(c, loop, hosts, host)  # noqa: E731
    found = train(c, tmp_path / "replicas", "lazy", "lazy", run, replicated=True)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_server_without_a_gpu_says_so(c):
    with pytest.raises(coordinator.CoordinatorError, match="this server sees no such GPU"):
        coordinator.torch.host(c, Net, lambda net: None, optimizer_device="cuda")


@pytest.mark.parametrize(("threads", "expected"), [(None, 1), (3, 3)])
def test_a_server_has_its_own_thread_count(start, threads, expected):
    c = start(1, threads_per_worker=1, threads_per_server=threads, preload=["torch"])
    model = coordinator.torch.host(c, Net, lambda net: torch.optim.SGD(net.parameters()))
    assert model.call(lambda *_: torch.get_num_threads()) == expected
    assert c.schedule(torch.get_num_threads).fetch() == 1
