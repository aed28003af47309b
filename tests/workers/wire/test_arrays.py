import subprocess
import sys
import warnings

import numpy as np
import pytest

from tests.arrays import each_kind_of_array
from workers.common.errors import SerializationError
from workers.wire.protocol.base import payload_size
from workers.wire.serialization.payloads import Buffers, pack, unpack

MANY = 2**17  # elements, enough to leave the pickle


def sent(value):
    return unpack(pack(value))


def is_out_of_band(value):
    payload = pack(value)
    return not isinstance(payload, bytes) and payload.sizes[0] < 2000


def test_packing_loads_no_array_library():
    program = (
        "import sys; from workers.wire.serialization.payloads import pack, unpack\n"
        "class Tensor: pass\n"
        "assert type(unpack(pack([Tensor()]))[0]) is Tensor\n"
        "assert not {'numpy', 'torch', 'jax', 'ctypes'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@each_kind_of_array
def test_any_numpy_array_arrives_equal_and_writable(array):
    back = sent(array)
    assert (type(back), back.dtype, back.shape) == (type(array), array.dtype, array.shape)
    assert back.tolist() == array.tolist()
    assert back.flags.writeable


def test_a_large_array_travels_beside_the_pickle_even_if_it_is_strided():
    assert is_out_of_band(np.ones(MANY))
    assert is_out_of_band(np.ones(MANY)[::2])


@pytest.mark.slow
class TestTorch:
    @pytest.mark.parametrize("rows", [2, MANY])
    def test_tensors_of_every_kind_arrive_equal(self, torch, rows):
        base = torch.rand(rows, 4)
        tensors = {
            "scalar": torch.tensor(True),
            "empty": base[:0],
            "offset": base[1:],
            "strided": base[:, 1::2],
            "expanded": base[:, :1].expand(rows, 3),
            "windows": base.view(-1).unfold(0, 3, 1),
            "bfloat16": base.bfloat16(),
            "float8": base.to(torch.float8_e4m3fn),
            "complex": (pair := torch.complex(base, base)),
            "conjugate": pair.conj(),
            "negative": pair.conj().imag,
            "as_integers": base.view(torch.int32),
        }
        torch.testing.assert_close(sent(tensors), tensors, rtol=0, atol=0)

    def test_large_tensors_and_parameters_travel_beside_the_pickle(self, torch):
        assert is_out_of_band(torch.ones(MANY, dtype=torch.bfloat16))
        assert is_out_of_band(torch.nn.Linear(512, 512, bias=False))

    def test_a_slice_leaves_its_storage_behind(self, torch):
        whole = torch.arange(MANY)
        assert payload_size(pack([whole[5:9], whole[:: MANY // 4], whole[:0]])) < 1000

    def test_memory_order_is_kept(self, torch):
        images = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
        for tensor in (images, torch.rand(2, 3).T):
            assert sent(tensor).stride() == tensor.stride()
            assert torch.equal(sent(tensor), tensor)

    def test_parameters_and_requires_grad_are_kept_but_not_the_graph(self, torch):
        weight, marked = torch.nn.Parameter(torch.ones(2)), torch.ones(2)
        weight.role = marked.role = "guard"
        frozen = torch.nn.Parameter(torch.ones(2), requires_grad=False)
        weight, marked, frozen, result = sent([weight, marked, frozen, weight * 2])
        assert type(weight) is type(frozen) is torch.nn.Parameter
        assert (weight.requires_grad, frozen.requires_grad) == (True, False)
        assert weight.role == marked.role == "guard"
        assert result.requires_grad and result.is_leaf
        (weight * result).sum().backward()
        assert weight.grad.tolist() == [2, 2]

    @pytest.mark.parametrize("width", [2, 512])
    def test_tied_weights_are_sent_once_and_stay_tied(self, torch, width):
        module = torch.nn.Sequential(*(torch.nn.Linear(width, width, False) for _ in range(2)))
        module[1].weight = module[0].weight
        back = sent(module)
        assert back[1].weight is back[0].weight
        assert payload_size(pack(module.state_dict())) < module[0].weight.nbytes + 2000
        state = sent(module.state_dict())
        state["0.weight"].fill_(7)
        assert state["1.weight"].eq(7).all()

    @pytest.mark.parametrize("size", [2, MANY])
    def test_sender_and_receiver_do_not_see_each_others_writes(self, torch, size):
        tensor = torch.zeros(size)
        payload = pack(tensor)
        tensor += 1
        assert unpack(payload).sum() == 0
        assert unpack(pack(tensor)).add_(1)[0] == 2
        assert tensor[0] == 1
        assert tensor.resize_(2 * size).shape == (2 * size,)

    def test_a_borrowed_payload_keeps_its_tensor_alive(self, torch):
        payload = pack(torch.full((2 * MANY,), 3.0)[::2], Buffers.BORROW)
        litter = [torch.zeros(MANY) for _ in range(8)]
        assert bytes(payload.block.chunks()[2]) == (litter[0] + 3).numpy().tobytes()

    @pytest.mark.filterwarnings("ignore")
    def test_tensors_that_are_not_plain_memory_fall_back_on_pickle(self, torch):
        quantized = torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)
        for tensor in (torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr(), quantized):
            torch.testing.assert_close(sent(tensor), tensor)
        assert sent(torch.empty(2, device="meta")).is_meta
        nested = sent(torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]))
        assert [len(row) for row in nested.unbind()] == [1, 2]

    def test_a_tensor_from_a_gpu_lands_on_the_cpu_where_there_is_none(self, torch):
        if torch.cuda.is_available():
            pytest.skip("this machine has a GPU")
        forged = pack(torch.ones(2)).replace(b"\x8c\x03cpu", b"\x8c\x06cuda:3")
        assert b"cuda:3" in forged
        back = unpack(forged[:2] + forged[11:])  # without the frame, whose length is now wrong
        assert (back.device.type, back.tolist()) == ("cpu", [1, 1])

    def test_a_tensor_on_a_gpu_arrives_on_one(self, torch):
        if not torch.cuda.is_available():
            pytest.skip("this machine has no GPU")
        tensor = torch.arange(MANY, device="cuda")[::2]
        assert is_out_of_band(tensor)
        torch.testing.assert_close(sent(tensor), tensor)

    def test_a_shared_tensor_is_a_view_and_raises_no_warning(self, torch):
        payload = pack(torch.ones(MANY), Buffers.PUBLISH)
        torch.set_warn_always(True)
        try:
            with warnings.catch_warnings(action="error"):
                back = unpack(payload, read_only=True)
        finally:
            torch.set_warn_always(False)
        assert back.sum() == MANY
        assert not back.untyped_storage().resizable()  # as a copy would be

    @pytest.mark.parametrize("workers", [0, 1])
    @pytest.mark.parametrize("size", [2, MANY])
    def test_a_write_to_a_shared_tensor_reaches_no_later_closure(self, torch, start, workers, size):
        def spoil(value, key):
            return value[key].detach()[:1].add_(1).item()

        c = start(workers)
        shared = c.share({"plain": torch.zeros(size), "own": torch.nn.Parameter(torch.zeros(size))})
        keys = ["plain", "plain", "own", "own"]
        assert c.fetch([c.schedule(spoil, shared, key) for key in keys]) == [1] * 4


@pytest.mark.slow
class TestJax:
    @pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool", "complex64"])
    @pytest.mark.parametrize("shape", [(), (0, 2), (2, 3), (MANY,)])
    def test_arrays_arrive_as_jax_arrays(self, jax, dtype, shape):
        array = jax.random.normal(jax.random.key(0), shape).astype(dtype)
        back = sent(array)
        assert isinstance(back, jax.Array)
        assert (back.dtype, back.shape) == (array.dtype, shape)
        assert (back == array).all()

    def test_a_large_array_travels_beside_the_pickle(self, jax):
        assert is_out_of_band({"w": jax.numpy.ones(MANY, "bfloat16")})

    def test_weak_types_and_random_keys_are_kept(self, jax):
        assert sent(jax.numpy.asarray(1.0)).weak_type
        key = jax.random.key(3)
        assert jax.random.uniform(sent(key)) == jax.random.uniform(key)

    def test_double_precision_is_not_narrowed_silently(self, jax):
        with jax.enable_x64(True):
            payload = pack(jax.numpy.ones(2, "float64"))
        with pytest.raises(SerializationError, match="JAX_ENABLE_X64"):
            unpack(payload)

    def test_results_outlive_the_reuse_of_shared_memory(self, jax, start):
        c = start(1)
        results = [c.schedule(jax.numpy.full, MANY, n, "float32").fetch() for n in range(8)]
        assert [float(result.mean()) for result in results] == list(range(8))
