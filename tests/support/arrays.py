"""Strided arrays on the CPU or a GPU, whose whole memory a test can read back."""

import numpy as np

POISON = 0xA5


class Strided:
    """A view with its dimensions in random order and gaps between them, amid poison."""

    def __init__(self, rng, shape, dtype, on_gpu, values=None):
        plain = rng.random() < 0.5
        order = range(len(shape)) if plain else rng.sample(range(len(shape)), len(shape))
        strides, step = [0] * len(shape), 1 if plain else rng.choice([1, 1, 2])
        for dim in reversed(order):
            strides[dim] = step
            step = step * max(shape[dim], 1) + (0 if plain else rng.randrange(3))
        first = 0 if plain else rng.randrange(4)
        self._host = np.full((first + step) * dtype.itemsize, POISON, np.uint8)
        self._view = lambda memory: np.ndarray(
            shape, dtype, memory, first * dtype.itemsize, [s * dtype.itemsize for s in strides]
        )
        self.array = self._view(self._host)
        if values is not None:
            self.array[...] = values
        self._gpu = None
        if on_gpu:
            import torch

            self._gpu = torch.from_numpy(self._host).cuda()
            typed = self._gpu.view(getattr(torch, dtype.name))
            self.array = typed.as_strided(shape, strides, first)

    def read(self):
        """The values; asserts that nothing around them was written."""
        memory = self._host.copy() if self._gpu is None else self._gpu.cpu().numpy()
        view = self._view(memory)
        values = view.copy()
        view.view(f"V{view.itemsize}")[...] = np.void(bytes([POISON]) * view.itemsize)
        assert (memory == POISON).all(), "bytes outside the view were written"
        return values


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes(), f"\n{actual}\n!=\n{expected}"
