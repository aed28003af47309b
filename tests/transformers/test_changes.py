"""What the script's code reads is current, and what it changes reaches the next step."""

import copy
import functools
import gc
import itertools
import threading

import numpy as np
import pytest

transformers = pytest.importorskip("transformers")

import torch  # noqa: E402
from transformers.models.llama import modeling_llama  # noqa: E402

import coordinator.torch  # noqa: E402
from coordinator.transformers import Trainer  # noqa: E402
from tests.transformers import jobs  # noqa: E402
from tests.transformers.jobs import On, assert_alike, short_job  # noqa: E402

pytestmark = pytest.mark.timeout(300)
slow = pytest.mark.slow


def calling(*callbacks, **options):
    return lambda folder: short_job(folder, **options) | {"callbacks": [*callbacks]}


def mixtral():
    options = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    return jobs.llama(kind=transformers.MixtralForCausalLM, **options)


def loss_of(net):
    return net(input_ids=(ids := torch.arange(2, 10)[None]), labels=ids).loss.item()


def hosted_loss(model):
    with model.evaluate() as net:
        return loss_of(net)


@slow
def test_a_mixture_of_experts_keeps_its_balancing_loss(c, both):
    assert_alike(*both(lambda folder: short_job(folder, mixtral())))


@slow
def test_a_hosted_mixture_of_experts_keeps_it_too(c):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    # No worker has yet built a model of this class.
    net = jobs.llama(kind=transformers.Qwen2MoeForCausalLM, output_router_logits=True, **sizes)
    found = c.schedule(hosted_loss, coordinator.torch.host(c, net, None)).fetch()
    assert found == pytest.approx(loss_of(net.eval()), rel=1e-6)


class Penalised:
    strength = 0.0

    def __call__(self, outputs, labels, num_items_in_batch=None):
        return outputs.logits.square().mean() * self.strength + outputs.logits[..., 2].mean()


def test_a_callback_anneals_the_loss_object(both):
    def make(folder):
        loss = Penalised()
        ramp = On("on_step_begin", lambda step: setattr(loss, "strength", step / 2))
        return short_job(folder) | {"compute_loss_func": loss, "callbacks": [ramp]}

    assert_alike(*both(make))


@slow
def test_a_callback_changes_what_a_function_has_captured(both):
    def make(folder):
        scale, table = 1.0, np.ones(2)

        def loss(outputs, labels, num_items_in_batch=None):
            return outputs.logits.square().mean() * scale * table[1]

        def change():
            nonlocal scale
            scale *= 2
            table[1] += 1

        return short_job(folder) | {"compute_loss_func": loss, "callbacks": [On("on_log", change)]}

    assert_alike(*both(make))


@slow
def test_a_mean_teacher_follows_its_student(both):
    class Taught(transformers.Trainer):
        def __init__(self, **options):
            super().__init__(**options)
            self.teacher = copy.deepcopy(self.model)
            self.add_callback(On("on_step_end", self.follow))

        def follow(self):
            for old, new in zip(self.teacher.parameters(), self.model.parameters(), strict=True):
                old.data.lerp_(new.data, 0.5)

        def compute_loss(self, model, inputs, num_items_in_batch=None):
            with torch.no_grad():
                target = self.teacher(**inputs).logits
            return (outputs := model(**inputs)).loss + (outputs.logits - target).square().mean()

    assert_alike(*both(short_job, stock=Taught))


def double(layer, inputs, output):
    return 2 * output


def add_a_layer(model, optimizer):
    torch.manual_seed(0)
    model.lm_head = torch.nn.Sequential(new := torch.nn.Linear(16, 16), model.lm_head)
    optimizer.param_groups[0]["params"] += new.parameters()


def zero_the_moments(optimizer):
    for moments in optimizer.state.values():
        moments["exp_avg"].zero_()


CHANGES = {
    "the configuration": lambda model: setattr(model.config, "num_hidden_layers", 0),
    "a hook": lambda model: model.model.norm.register_forward_hook(double),
    "a layer": add_a_layer,
    "a layer without weights": lambda model: setattr(
        model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()
    ),
    "a parametrization": lambda model: torch.nn.utils.parametrize.register_parametrization(
        model.model.norm, "weight", torch.nn.Tanh()
    ),
    "a dtype": lambda model, optimizer: (model.double(), optimizer.state.clear()),
    "a buffer": lambda model: model.model.rotary_emb.inv_freq.data.mul_(3),
    "one element": lambda model: model.lm_head.weight.detach().numpy().__setitem__((3, 5), 9),
    "the moments": zero_the_moments,
    "the optimizer's whole state": lambda optimizer: optimizer.state.clear(),
    "the clipping": lambda args: setattr(args, "max_grad_norm", 0.01),
}


@slow
@pytest.mark.parametrize("what", CHANGES)
def test_a_callback_changes(both, what):
    assert_alike(*both(calling(On("on_step_end", CHANGES[what], steps=[2]))))


@slow
def test_a_callback_switches_to_a_second_adapter(both):
    peft = pytest.importorskip("peft")

    def make(folder):
        model = peft.get_peft_model(jobs.llama(), peft.LoraConfig(r=2), adapter_name="first")
        model.add_adapter("second", peft.LoraConfig(r=2))
        own = [each for name, each in model.named_parameters() if "lora_" in name]
        switch = On("on_step_begin", lambda: model.set_adapter("second"), steps=[2])
        optimizers = torch.optim.SGD(own, 0.1), None
        return short_job(folder, model) | {"callbacks": [switch], "optimizers": optimizers}

    assert_alike(*both(make))


@slow
def test_a_subclass_swaps_other_weights_in_to_evaluate(both):
    class Swapping(transformers.Trainer):
        def evaluate(self, **options):
            live = copy.deepcopy(self.model.state_dict())
            self.model.load_state_dict(jobs.llama(seed=1).state_dict())
            super().evaluate(**options)
            self.model.load_state_dict(live)
            return {}

    assert_alike(*both(calling(eval_strategy="steps", eval_steps=2), stock=Swapping))


@slow
def test_aliases_that_a_callback_has_kept_stay_current(both):
    class Keeper(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, model, **_):
            self.array, self.seen = model.lm_head.weight.detach().numpy(), []

        def on_step_end(self, args, state, control, model, optimizer, **_):
            if state.global_step == 1:
                self.moment = optimizer.state[model.lm_head.weight]["exp_avg"]
            self.seen += [self.array.sum().item(), self.moment.abs().sum().item()]
            self.array[0] = 0
            self.moment[1] = 0

    ours, stock = both(lambda folder: short_job(folder) | {"callbacks": [Keeper()]})
    assert_alike(ours, stock)
    mine, theirs = (each.pop_callback(Keeper).seen for each in (ours, stock))
    assert mine == pytest.approx(theirs, abs=1e-3)


@slow
@pytest.mark.parametrize("how", ["method", "wrapper", "function", "table", "during training"])
def test_a_patch_of_the_library_reaches_the_workers_and_does_not_stay(c, tmp_path, how):
    norm, plain = modeling_llama.LlamaRMSNorm, modeling_llama.LlamaRMSNorm.forward
    attentions = modeling_llama.ALL_ATTENTION_FUNCTIONS

    def doubled(self, x):
        return 2 * plain(self, x)

    def sharp(*args, scaling, attend=attentions["sdpa"], **options):
        return attend(*args, scaling=9 * scaling, **options)

    def train(kind, is_patched, **options):
        with pytest.MonkeyPatch.context() as patch:
            change = {
                "wrapper": lambda: patch.setattr(norm, "forward", functools.wraps(plain)(doubled)),
                "function": lambda: patch.setattr(modeling_llama, "rotate_half", torch.sin),
                "table": lambda: patch.setitem(attentions._global_mapping, "sdpa", sharp),
            }.get(how, lambda: patch.setattr(norm, "forward", doubled))
            callbacks = [On("on_step_end", change, [1])] * (is_patched and "during" in how)
            if is_patched and not callbacks:
                change()
            (trainer := kind(**short_job(tmp_path), callbacks=callbacks, **options)).train()
        return trainer

    for is_patched in (True, False):
        assert_alike(
            train(Trainer, is_patched, coordinator=c), train(transformers.Trainer, is_patched)
        )


@slow
def test_the_precision_follows_accelerates_variable(both, monkeypatch, tmp_path):
    class Telling(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            found = []
            hook = model.lm_head.register_forward_hook(lambda *seen: found.append(seen[2].dtype))
            loss = super().compute_loss(model, inputs, **options)
            hook.remove()
            self.log({"bits": found[0].itemsize * 8})
            return loss

    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    ours, stock = both(short_job, stock=Telling)
    assert_alike(ours, stock, 1e-2)
    assert ours.state.log_history[0]["bits"] == 16
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    with pytest.raises(ValueError, match=r"ACCELERATE_MIXED_PRECISION=fp16.*bf16=True"):
        Trainer(**short_job(tmp_path))


@slow
def test_what_cannot_be_sent_is_no_fault_until_a_batch_uses_it(c, tmp_path):
    class Own(Trainer):
        def compute_loss(self, model, inputs, **options):
            if self.state.global_step == 3:
                self.lock.acquire()
            return super().compute_loss(model, inputs, **options)

    count = On("on_step_end", lambda: next(trainer.counter))
    trainer = Own(**short_job(tmp_path), callbacks=[count], coordinator=c)
    trainer.lock, trainer.counter = threading.Lock(), itertools.count()
    with pytest.raises(coordinator.SerializationError, match="'lock' cannot be sent"):
        trainer.train()
    assert trainer.state.global_step == 3


TOO_LATE = {
    "gradient": ("on_pre_optimizer_step", lambda model: model.lm_head.weight.grad, "`grad`"),
    "used gradient": ("on_optimizer_step", lambda model: model.lm_head.weight.grad, "`grad`"),
    "weights": ("on_substep_end", lambda model: model.lm_head.weight.sum(), "used the weights"),
    "rate": (
        "on_pre_optimizer_step",
        lambda optimizer: optimizer.param_groups[0].update(lr=1),
        "changed what the step uses",
    ),
    "layer": (
        "on_substep_end",
        lambda model: setattr(model.model.norm, "variance_epsilon", 1),
        "changed what the step uses",
    ),
    "stop": (
        "on_substep_end",
        lambda control: setattr(control, "should_training_stop", True),
        "`on_step_end`",
    ),
    "tensor hook": ("on_step_end", lambda model: model.lm_head.weight.register_hook(abs), "hook"),
}


@slow
@pytest.mark.parametrize("what", TOO_LATE)
def test_what_a_callback_cannot_do_here_is_refused(c, tmp_path, what):
    event, action, complaint = TOO_LATE[what]
    trainer = Trainer(**short_job(tmp_path), callbacks=[On(event, action, [1])], coordinator=c)
    with pytest.raises(ValueError, match=complaint):
        trainer.train()
    assert trainer.state.global_step == 1


@slow
def test_code_that_would_stay_in_the_script_unseen_is_refused(c, tmp_path):
    with pytest.raises(ValueError, match="its own `_clip_grad_norm`"):
        type("Own", (Trainer,), {"_clip_grad_norm": print})(**short_job(tmp_path))
    optimizer = torch.optim.SGD((job := short_job(tmp_path))["model"].parameters())
    optimizer.step = lambda *_: None
    with pytest.raises(ValueError, match="`step` has been replaced"):
        Trainer(**job, optimizers=(optimizer, None), coordinator=c).train()
    everywhere = torch.nn.modules.module.register_module_forward_hook(double)
    with everywhere, pytest.raises(ValueError, match="registered for all modules"):
        Trainer(**short_job(tmp_path), coordinator=c).train()


@slow
def test_a_stop_at_the_beginning_of_a_step_applies_none_of_it(both):
    stop = On("on_step_begin", lambda control: setattr(control, "should_training_stop", True), [2])
    assert_alike(*both(calling(stop)))


@slow
def test_a_callback_that_uses_no_tensor_costs_no_transfer(c, tmp_path, monkeypatch):
    def call(self, fn):
        if trainer.state.global_step in (1, 2, 3):
            called.add((trainer.state.global_step, getattr(fn, "func", fn).__name__))
        return plain(self, fn)

    def look(model, optimizer, step):
        assert model.device.type == "cpu" and model.num_parameters() and optimizer.param_groups
        if step == 3:
            model.lm_head.weight.norm()
        held.append(
            sum(type(each) is torch.Tensor and each.shape == (24, 16) for each in gc.get_objects())
        )

    called, held, plain = set(), [], coordinator.torch.Model.call
    monkeypatch.setattr(coordinator.torch.Model, "call", call)
    jobs.llama(tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    job = short_job(tmp_path, model, max_steps=6, save_strategy="steps", save_steps=4)
    (trainer := Trainer(**job, callbacks=[On("on_step_end", look)], coordinator=c)).train()
    assert {each for each in called if each[1] != "write_settings"} == {(3, "read")}
    assert held[4] <= held[0]  # The moments that the save has fetched are gone again.
    assert len(trainer.optimizer.state) == len([*trainer.model.parameters()])
