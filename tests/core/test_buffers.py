import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from stoker.core import buffers

HOLDERS = [
    lambda array: array,
    lambda array: array[1:].T,
    lambda array: torch.from_numpy(array)[1],
    lambda array: torch.from_numpy(array).t().numpy()[0],
    lambda array: torch.from_dlpack(array),
]


@given(st.lists(st.tuples(st.sampled_from(HOLDERS), st.booleans()), max_size=30))
def test_memory_that_anything_still_refers_to_is_never_handed_out_again(steps):
    kept = []
    for number, (hold, drop_one) in enumerate(steps):
        array = buffers.empty((3, 5), np.float32)
        array[:] = number
        kept.append((number, hold(array)))
        del array, kept[:drop_one]
        assert all((held == own).all() for own, held in kept)


def test_memory_is_used_again_once_it_is_let_go():
    first = buffers.empty((7, 9), np.uint8)
    first[:] = 7
    address = first.ctypes.data
    del first
    others = [np.ones(7 * 9 + 64, np.uint8) for _ in range(9)]  # They would take freed memory.
    assert buffers.empty((7, 9), np.uint8).ctypes.data == address and others
