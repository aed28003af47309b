"""What no stand-in can show. These skip without a GPU."""

import os

import pytest
import torch

import coordinator
import coordinator.torch
from tests.gpu import jobs
from tests.replicas.test_real import replace_first_hosts
from tests.support import die_once
from tests.torch import test_devices

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
]


class Net(torch.nn.Module):
    """By default, CUDA adds up the gradients of these three layers in an order that varies."""

    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(32, 64)
        self.convolution = torch.nn.Conv1d(64, 64, 3, padding=1)
        self.attention = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
        self.head = torch.nn.Linear(64, 32)

    def forward(self, tokens):
        return self.head(self.attention(self.convolution(self.embedding(tokens).mT).mT))


def micro_batch(model, deadly):
    me = coordinator.current()
    x = torch.tensor(me.rng.integers(32, size=(16, 256)), device="cuda")
    with model.step() as net:
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(net(x).flatten(0, 1), x.flatten())
        loss.backward()
    if (me.step, me.rank) in deadly:
        die_once()
    return loss.item()


def test_steps_in_bfloat16_learn_and_a_kill_changes_no_bit(start):
    def train(workers, deadly):
        c = start(workers, seed=0, threads_per_worker=1, gpus_per_worker=0.5)
        model = coordinator.torch.host(
            c, Net, lambda net: torch.optim.AdamW(net.parameters(), 0.01), device="cuda"
        )
        steps = list(c.steps(micro_batch, model, deadly, accumulate=2, stop=30))
        assert sum(steps[-1].values) < 0.7 * sum(steps[0].values)
        return model.state_dict()

    torch.testing.assert_close(train(2, [(3, 1)]), train(1, []), rtol=0, atol=0)


@pytest.mark.parametrize(("device", "home"), [("cuda", "cpu"), ("cpu", "cuda"), ("cuda", "cuda")])
def test_the_weights_are_those_of_the_cpu(start, tmp_path, device, home):
    expected = test_devices.train(start(1, seed=0), tmp_path / "cpu", "cpu", "cpu")
    found = test_devices.train(start(1, seed=0), tmp_path / "cuda", device, home)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.timeout(300)
def test_replicas_on_a_gpu_outlive_their_first_hosts(start, cluster, host, tmp_path):
    def train(c, name, *run, **options):
        return test_devices.train(c, tmp_path / name, "cuda:0", "cuda", *run, **options)

    expected = train(start(1, seed=0), "one")
    c, hosts = start(2, cluster=cluster, seed=0), [host(), host()]
    run = lambda loop: replace_first_hosts(c, loop, hosts, host)  # noqa: E731
    torch.testing.assert_close(train(c, "many", run, replicated=True), expected, rtol=0, atol=0)


def test_a_trainer_ends_with_the_same_weights_twice(tmp_path):
    transformers = pytest.importorskip("transformers")
    from coordinator.transformers import Trainer

    def weights(folder):
        transformers.set_seed(0)
        config = transformers.GPT2Config(n_layer=2, n_embd=128, n_head=2, vocab_size=64)
        data = [{"input_ids": each, "labels": each} for each in torch.randint(64, (32, 512))]
        args = transformers.TrainingArguments(folder, max_steps=4, bf16=True, save_strategy="no")
        Trainer(model := transformers.GPT2LMHeadModel(config), args, train_dataset=data).train()
        return model.state_dict()

    jobs.assert_equal(weights(tmp_path / "first"), weights(tmp_path / "second"))


def test_cuda_graphs_are_recorded_once(c):
    def build():
        (net := jobs.make_net()).register_buffer("mask", torch.ones(jobs.WIDTH), persistent=False)
        net.register_forward_hook(lambda net, _, output: output * net.mask)
        net.compile(mode="reduce-overhead")
        return net

    def recorded(_):
        from torch._inductor.cudagraph_trees import get_manager

        return sum(map(len, get_manager(0).roots.values()))

    counts = jobs.train(c, jobs.host(c, build), 8, look=recorded)
    assert counts[-1] == counts[3] > 0


def test_a_cuda_tensor_goes_to_a_closure_and_comes_back(c):
    sent = torch.arange(1 << 20, dtype=torch.float32, device="cuda")
    assert c.schedule(lambda tensor: tensor * 2, sent).fetch().cpu().equal(sent.cpu() * 2)


def test_a_worker_sees_only_its_own_gpu(start):
    def visible():
        return os.environ["CUDA_VISIBLE_DEVICES"], torch.cuda.device_count()

    c = start(count := torch.cuda.device_count(), gpus_per_worker=1)
    names, counts = zip(*c.fetch(c.gang(count, visible)), strict=True)
    assert len(set(names)) == count and set(counts) == {1}
