"""Every awkward kind of NumPy array, which both the wire and a snapshot must keep."""

import numpy as np
import pytest

each_kind_of_array = pytest.mark.parametrize(
    "array",
    [
        np.array(2.5),
        np.empty((0, 3), "int16"),
        np.array([True, False]),
        np.arange(10.0)[::-3],
        np.asfortranarray(np.arange(6).reshape(2, 3)),
        np.arange(24.0).reshape(2, 3, 4).transpose(1, 2, 0),
        np.broadcast_to(np.arange(3), (2, 3)),
        np.frombuffer(b"abcd", "uint8"),
        np.frombuffer(bytes(2**17), "uint8"),  # large enough to leave the pickle
        np.frombuffer(bytes(32), "complex128"),
        np.arange(3, dtype=">f4"),
        np.array(["2020-01-01"], "datetime64[D]"),
        np.array(["a", "bc"]),
        np.array([{"a": 1}, None]),
        np.zeros(2, [("x", "f4"), ("y", "i1")]),
        np.ma.masked_array([1, 2], [True, False]),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
