"""Layers and parameters arrive as what they were."""

import pickle

import pytest

from workers.wire.serialization.payloads import dumps
from workers.wire.serialization.tensors import leaving_out

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402


class Scaled(nn.Parameter):
    pass


def test_a_parametrized_layer_computes_and_trains_as_before():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(3, 2))
    copy, x = pickle.loads(dumps(layer)), torch.randn(4, 3)
    assert torch.equal(copy(x), layer(x)) and type(copy) is not type(layer)
    copy(x).sum().backward()
    assert all(each.grad is not None for each in copy.parameters())


def test_a_subclass_of_parameter_keeps_its_class_and_attributes():
    layer = nn.Linear(3, 2)
    layer.weight = Scaled(torch.ones(2, 3, dtype=torch.int8), requires_grad=False)
    layer.weight.scale, layer.weight.owner = torch.tensor(0.5), layer
    copy = pickle.loads(dumps(layer))
    assert type(copy.weight) is Scaled and torch.equal(copy.weight, layer.weight)
    assert copy.weight.scale == 0.5 and copy.weight.owner is copy


def test_tensors_that_are_left_out_arrive_with_their_form_alone():
    layer = nn.Conv2d(64, 64, 3).to(memory_format=torch.channels_last)
    with leaving_out([layer.weight]):
        data = dumps((layer, layer.weight.detach()))
    copy, alias = pickle.loads(data)
    assert len(data) < layer.weight.nbytes / 10 < len(dumps(layer))
    assert (copy.weight.shape, copy.weight.stride()) == (layer.weight.shape, layer.weight.stride())
    assert alias.is_set_to(copy.weight) and torch.equal(copy.bias, layer.bias)
