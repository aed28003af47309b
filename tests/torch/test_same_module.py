"""Whenever a block begins, the worker's module is exactly the hosted one."""

from functools import partial

import pytest

import coordinator

pytestmark = pytest.mark.slow
torch = pytest.importorskip("torch")
host = pytest.importorskip("coordinator.torch").host
nn = torch.nn
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.fixture(scope="module")
def c():
    """Its one worker keeps whatever a block leaves in it."""
    with coordinator.Coordinator(1, seed=0, threads_per_worker=1, preload=["torch._dynamo"]) as c:
        yield c


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = nn.Parameter(torch.zeros(1))
        self.teacher = nn.Parameter(torch.zeros(1), requires_grad=False)
        self.dropout, self.norm = nn.Dropout(), nn.BatchNorm1d(1)
        self.register_buffer("load", torch.zeros(4, dtype=torch.long))
        self.register_buffer("cache", torch.zeros(1), persistent=False)
        self.options, self.calls = {"scale": 1}, 0


def sgd(net):
    return torch.optim.SGD(net.parameters(), lr=1)


def with_hook(when, hook):
    def make(net):
        optimizer = sgd(net)
        getattr(optimizer, f"register_step_{when}_hook")(lambda *_: hook(net) and None)
        return optimizer

    return make


def in_step(model, act):
    with model.step() as net:
        (-next(each for each in net.parameters() if each.requires_grad).sum()).backward()
        return act(net)


def in_evaluate(model, act):
    with model.evaluate() as net:
        return act(net)


def train(c, model, act, steps=1, accumulate=1):
    loop = c.steps(in_step, model, act, accumulate=accumulate, stop=c.global_step + steps)
    return [step.values[0] for step in loop]


def described(net):
    state = {key: (each.dtype, each.tolist()) for key, each in net.state_dict().items()}
    del state["student"]
    return state, repr(net), net.options, net.calls, net.cache.item(), len(net._forward_hooks)


@pytest.mark.parametrize("through_data", [False, True])
def test_a_hooks_change_to_a_frozen_parameter_reaches_workers_and_saves(c, tmp_path, through_data):
    def average(net):
        (net.teacher.data if through_data else net.teacher).lerp_(net.student.detach(), 0.5)

    model = host(c, Net, with_hook("post", average), save_frozen=False)
    assert train(c, model, lambda net: net.teacher.item(), 4) == [0, 0.5, 1.25, 2.125]
    (saves := c.checkpoints(tmp_path)).save()
    saves.restore(only=[model])
    assert model.state_dict()["teacher"] == 3.0625


MEANT_TO_LAST = {
    "teacher": lambda net: net.teacher.data.add_(1),
    "norm.bias": lambda net: setattr(net.norm, "bias", nn.Parameter(torch.ones(1))),
    "dropout": lambda net: setattr(net, "dropout", nn.Identity()),
    "norm.weight": lambda net: net.norm.weight.detach().numpy().fill(3),
}
MEANT_TO_LAST_IN_TRAINING = {
    "calls": lambda net: setattr(net, "calls", net.calls + 1),
    "cache": lambda net: net.cache.add_(1),
    "options.scale": lambda net: net.options.update(scale=2),
}


@pytest.mark.parametrize(
    ("block", "name"),
    [
        *((block, name) for block in (in_step, in_evaluate) for name in MEANT_TO_LAST),
        *((in_step, name) for name in MEANT_TO_LAST_IN_TRAINING),
    ],
)
def test_what_a_block_changes_is_dropped_with_a_warning(c, block, name):
    model, act = host(c, Net, sgd), (MEANT_TO_LAST | MEANT_TO_LAST_IN_TRAINING)[name]
    with pytest.warns(RuntimeWarning, match=f"a block has changed '{name}'"):
        c.schedule(block, model, lambda net: act(net) is None).fetch()
    assert train(c, model, described) == [described(Net())]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_cast_or_a_hook_for_one_evaluation_is_dropped_without_a_word(c):
    def act(net):
        net.student.register_hook(lambda gradient: 0 * gradient)
        net.bfloat16().register_forward_hook(print)

    c.schedule(in_evaluate, model := host(c, Net, sgd), act).fetch()
    assert train(c, model, described) == [described(Net())]
    assert model.state_dict()["student"] == 1


@pytest.mark.filterwarnings("ignore:a block has changed")
def test_merging_an_adapter_leaves_no_rounding_behind(c):
    peft = pytest.importorskip("peft")

    def build():
        config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
        return peft.get_peft_model(nn.Sequential(nn.Linear(64, 64)), config)

    def base(net):
        return net.base_model.model[0].base_layer.weight.clone()

    before = c.schedule(in_evaluate, model := host(c, build, sgd), base).fetch()
    c.schedule(in_evaluate, model, lambda net: (net.merge_adapter(), net.unmerge_adapter())).fetch()
    assert_equal(c.schedule(in_evaluate, model, base).fetch(), before)


def test_a_write_to_one_element_of_a_large_frozen_parameter_is_noticed_in_any_block(c):
    def build():
        (net := Net()).teacher = nn.Parameter(torch.zeros(2**20), requires_grad=False)
        return net

    def total(model, change=lambda _: 0):
        return c.schedule(
            in_evaluate, model, lambda net: (change(net), net.teacher.sum())[1]
        ).fetch()

    assert [total(model := host(c, build, sgd)), *(total(model) for _ in range(3))] == [0] * 4
    with pytest.warns(RuntimeWarning, match="'teacher'"):
        assert total(model, lambda net: net.teacher.data[12345].add_(1)) == 1
        assert total(model) == 0


def test_what_a_call_sets_reaches_workers_and_checkpoints(c, tmp_path):
    def edit(net, _):
        net.dropout.p, net.options["scale"] = 0.1, 5
        net.cache.add_(2)

    def read(net):
        return net.dropout.p, net.options["scale"], net.cache.item()

    model, saves = host(c, Net, sgd), c.checkpoints(tmp_path)
    first = saves.save()
    model.call(edit)
    assert train(c, model, read) == [(0.1, 5, 2)]
    saves.save()
    saves.restore(first.number, only=[model])
    assert train(c, model, read) == [(0.5, 1, 0)]
    saves.restore(only=[model])
    assert train(c, model, read) == [(0.1, 5, 2)]


def test_a_hook_that_a_call_adds_is_undone_with_a_warning(c):
    model = host(c, Net, sgd)
    with pytest.warns(RuntimeWarning, match="cannot reach the workers"):
        model.call(lambda net, _: net.register_forward_hook(print).id)
    assert model.call(lambda net, _: len(net._forward_hooks)) == 0


def test_layers_keep_their_evaluation_mode_unless_the_whole_module_has_it(c):
    def fixed_norm():
        (net := Net()).norm.eval()
        return net

    def modes(net):
        return net.norm.training, net.dropout.training

    assert train(c, host(c, fixed_norm, sgd), modes) == [(False, True)]
    model = host(c, Net().eval(), sgd)
    assert train(c, model, modes) == [(True, True)]
    model.call(lambda net, _: net.norm.eval())
    model.call(lambda net, _: net.eval())
    assert c.schedule(in_evaluate, model, modes).fetch() == (False, False)
    assert train(c, model, modes) == [(False, True)]


def test_a_pretrained_model_inside_another_trains_in_training_mode(c):
    class Pretrained(Net):
        @classmethod
        def from_pretrained(cls):
            return cls().eval()

    def build():
        return nn.Sequential(
            *(Pretrained.from_pretrained().requires_grad_(on) for on in (True, False))
        )

    assert train(c, host(c, build, sgd), lambda net: [each.training for each in net]) == [
        [True, False]
    ]


def wrapped(net):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    return checkpoint_wrapper(net)


def scripted(net):
    return torch.jit.script(net)


@pytest.mark.parametrize("wrap", [wrapped, scripted])
def test_batch_norm_counts_every_batch_inside_a_wrapper(c, wrap):
    def forward(net):
        net(torch.arange(4.0).reshape(4, 1))

    model = host(c, lambda: wrap(nn.Sequential(nn.BatchNorm1d(1))), sgd)
    train(c, model, forward, 3, accumulate=4)
    plain = nn.Sequential(nn.BatchNorm1d(1))
    for _ in range(12):
        forward(plain)
    for name, buffer in plain.named_buffers():
        torch.testing.assert_close(model.state_dict()[name], buffer)


def count(net):
    net.load[coordinator.current().rank % 3] += 2


def test_a_counter_is_added_up_on_request_and_otherwise_gives_a_warning(c):
    train(c, model := host(c, Net, sgd, buffers={"lo*": "add"}), count, 2, accumulate=4)
    assert model.state_dict()["load"].tolist() == [8, 4, 4, 0]
    with pytest.warns(RuntimeWarning, match="buffer 'load' .* only the last change was kept"):
        train(c, host(c, Net, sgd), count, accumulate=4)
    with pytest.raises(ValueError, match=r"names 'laod'.*'load'"):
        host(c, Net, sgd, buffers={"laod": "add"})


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_hook_sees_the_buffers_of_its_own_step(c):
    def drain(net):
        net.teacher.add_(net.load.sum())
        net.load.zero_()

    train(c, model := host(c, Net, with_hook("pre", drain)), count, 2)
    assert (model.state_dict()["teacher"], model.state_dict()["load"].sum()) == (4, 0)


def test_extra_state_lasts(c):
    class Counting(Net):
        def get_extra_state(self):
            return self.calls

        def set_extra_state(self, calls):
            self.calls = calls

    train(c, model := host(c, Counting, sgd), MEANT_TO_LAST_IN_TRAINING["calls"], 3)
    assert model.state_dict()["_extra_state"] == 3


def hooked():
    (net := Net()).student.register_hook(lambda gradient: gradient / 2)
    return net


def test_what_would_differ_from_a_plain_loop_is_refused_by_name(c):
    net = hooked()
    for words, module, optimizer, shards in [
        ("max_norm", nn.Embedding(2, 2, max_norm=1), sgd, 1),
        ("register_hook", net, sgd, 1),
        ("register_hook", lambda: net, sgd, 1),
        ("step hook", Net, with_hook("pre", id), 2),
        ("optimizer's function", Net, lambda net: net.student.register_hook(abs) and sgd(net), 1),
    ]:
        with pytest.raises(ValueError, match=words):
            host(c, module, optimizer, shards=shards)
    assert train(c, host(c, hooked, sgd), lambda net: net.student.grad.item()) == [-0.5]


def test_the_parameters_of_a_sparse_table_are_current(c):
    model = host(c, nn.Embedding(9, 1, sparse=True), sgd)
    model.load_state_dict({"weight": torch.ones(9, 1)})
    total = c.schedule(in_evaluate, model, lambda net: sum(map(torch.sum, net.parameters())))
    assert total.fetch() == 9


@pytest.mark.parametrize(
    "change",
    [
        lambda net: setattr(net, "student", nn.Parameter(torch.zeros(5))),
        lambda net: setattr(net.student, "data", torch.zeros(5)),
        lambda net: net.add_module("head", nn.Linear(1, 1)),
        lambda net: net.register_buffer("more", torch.zeros(1)),
        nn.Module.double,
    ],
)
def test_a_call_that_makes_another_module_is_refused_with_nothing_changed(c, change):
    def call(net, optimizer):
        net.teacher.add_(1)
        net.calls, optimizer.param_groups[0]["lr"] = 5, 0
        change(net)

    with pytest.raises(ValueError, match="Nothing was changed"):
        (model := host(c, Net, sgd)).call(call)
    assert model.call(lambda net, _: described(net)) == described(Net())
    assert train(c, model, described) == [described(Net())] and model.state_dict()["student"] == 1


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("kind", ["subclass", "wrapper"])
def test_a_frozen_tensor_subclass_works(c, kind):
    def build():
        from torch.testing._internal.two_tensor import TwoTensor

        ones = torch.ones(3)
        weight = ones.as_subclass(Tagged) if kind == "subclass" else TwoTensor(ones, ones.clone())
        (net := Net()).packed = nn.Parameter(weight, requires_grad=False)
        return net

    def total(net):
        return float(getattr(net.packed, "a", net.packed).sum())

    model = host(c, build, sgd)
    assert train(c, model, total) == [3]
    model.call(lambda net, _: net.packed.mul_(2) is None)
    assert train(c, model, total) == [6]


@pytest.mark.parametrize("dense_rank", [0, 1])
def test_a_table_may_get_a_sparse_and_a_dense_gradient_in_one_step(c, dense_rank):
    def micro_batch(model):
        with model.step() as table:
            is_dense = coordinator.current().rank == dense_rank
            (table.weight if is_dense else table(torch.tensor([1]))).sum().backward()

    table = nn.Embedding.from_pretrained(torch.zeros(3, 2), freeze=False, sparse=True)
    next(c.steps(micro_batch, model := host(c, table, sgd), accumulate=2))
    assert model.state_dict()["weight"][:, 0].tolist() == [-0.5, -1, -0.5]


def test_a_huge_but_finite_gradient_is_clipped(c):
    model = host(c, lambda: nn.Linear(4, 1, bias=False), sgd, clip_norm=1)
    before = model.state_dict()["weight"]
    train(c, model, lambda net: net.weight.grad.fill_(1e20) is None)
    torch.testing.assert_close(model.state_dict()["weight"], before - 0.5)
    assert model.gradient_norm() == pytest.approx(2e20)


@pytest.mark.parametrize("kind", ["step", "local_steps"])
def test_a_block_that_meets_the_end_of_its_shard_sends_what_it_has(c, kind):
    def micro_batch(model, data):
        with getattr(model, kind)() as net:
            for _ in range(3):
                net(torch.tensor(next(data))).sum().backward()
                if kind == "local_steps":
                    sgd(net).step()
                    net.zero_grad()

    model = host(c, nn.Embedding.from_pretrained(torch.zeros(5, 1), freeze=False), sgd)
    list(c.steps(micro_batch, model, c.dataset(lambda _: range(5), shards=1), epochs=1))
    assert model.state_dict()["weight"].flatten().tolist() == [-1] * 5


def test_cuda_without_a_gpu_for_each_worker_gives_a_warning(start):
    with pytest.warns(RuntimeWarning, match="GPU 0.*gpus_per_worker"):
        host(start(2), Net, sgd, device="cuda")


def test_a_server_keeps_no_sparse_gradient(c):
    def micro_batch(model):
        with model.step() as table:
            table(torch.tensor([1])).sum().backward()

    model = host(c, nn.Embedding(9, 2, sparse=True), sgd)
    list(c.steps(micro_batch, model, stop=c.global_step + 3))
    assert model.call(lambda *_: len(torch._utils._sparse_tensors_to_validate)) == 0
