"""Layers whose randomness is a function of the seed, case, pass, layer and window, and of nothing else."""

import contextlib
import hashlib
import math
import struct
import threading
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import nn

SELU_SATURATION = -1.7580993408473766  # The value that alpha dropout gives a dropped element.
# Special values of `KeyedDropout.shared_axis_count`.
ELEMENTWISE = 0
CHANNELWISE = -1
ITEMWISE = None
GENERATOR_STATE_BYTES = 32
HASH_KEY_BYTES = 8


class DrawContext(threading.local):
    """Tells the noise layers of a network the pass and window of each item in the current thread's batch.

    Attributes:
        call_counts: How often each layer, by index, has drawn since `start`.
    """

    def __init__(self) -> None:
        self.start((), [])

    def start(self, key: tuple[int, ...], items: Sequence[tuple[int, int]]) -> None:
        """Begin a call of the network.

        Args:
            key: (seed, case digest).
            items: (pass index, window index) for each item of the batch.
        """
        self._key = key
        self._items = items
        self.call_counts: Counter[int] = Counter()

    def create_item_keys(self, layer_index: int, per_window: bool) -> list[tuple[int, ...]]:
        """Create the keys of a layer's next draw. A layer that is called twice gets different keys.

        Args:
            layer_index: The index of the layer among the network's noise layers.
            per_window: Whether the windows of one pass get different keys.

        Returns:
            One key per item of the batch.
        """
        self.call_counts[layer_index] += 1
        return [
            (*self._key, pass_index, layer_index, self.call_counts[layer_index], window_index + 1 if per_window else 0)
            for pass_index, window_index in self._items
        ]


def create_generator(*key: int) -> np.random.Generator:
    """Create a random generator.

    Args:
        key: Non-negative integers.

    Returns:
        A generator that depends only on `key`.
    """
    return np.random.Generator(np.random.SFC64([len(key), *key]))


def _hash_key(key: tuple[int, ...], byte_count: int) -> bytes:
    return hashlib.blake2b(struct.pack(f"<{len(key)}Q", *key), digest_size=byte_count).digest()


class NoiseLayer(nn.Module):
    """The base class of the layers that draw from a `DrawContext`. They are connected only in a sampling copy."""

    draw_context: DrawContext | None = None
    layer_index = 0

    def connect_context(self, context: DrawContext | None, layer_index: int) -> None:
        """Make this layer draw from `context`.

        Args:
            context: The context of the network that contains the layer.
            layer_index: The layer's index among that network's noise layers.
        """
        self.draw_context = context
        self.layer_index = layer_index

    def iterate_generators(self, per_window: bool) -> Iterator[np.random.Generator]:
        """Seed a generator for each item of the batch.

        One generator is reused, because seeding a new one takes longer than a small layer does.

        Args:
            per_window: Whether the windows of one pass get different draws.

        Yields:
            The generator, which is valid until the next is requested.
        """
        assert self.draw_context is not None
        rng = create_generator()
        for key in self.draw_context.create_item_keys(self.layer_index, per_window):
            state = {"state": np.frombuffer(_hash_key(key, GENERATOR_STATE_BYTES), "<u8")}
            rng.bit_generator.state = {"bit_generator": "SFC64", "state": state, "has_uint32": 0, "uinteger": 0}
            yield rng

    @contextlib.contextmanager
    def seed_global_generator(self, device: torch.device) -> Iterator[None]:
        """Seed torch's generator from the draw context, and restore its state on exit.

        Args:
            device: The device whose generator to seed.
        """
        is_cuda = device.type == "cuda"
        with torch.random.fork_rng([device] if is_cuda else []):
            generator = torch.cuda.default_generators[device.index] if is_cuda else torch.default_generator
            generator.manual_seed(int(next(self.iterate_generators(per_window=True)).integers(2**63)))
            yield


class KeyedDropout(NoiseLayer):
    """Dropout with the distribution of torch's, and masks that the draw context determines.

    Args:
        rate: The probability of dropping.
        shared_axis_count: The number of trailing axes over which the mask is constant; or `CHANNELWISE` for all but the
            first two, or `ITEMWISE` for all but the first, as in stochastic depth. Only `ELEMENTWISE` masks differ
            between the windows of a pass.
        is_alpha: Whether to apply alpha dropout.
        rescale: Whether to multiply the kept elements by 1 / (1 - rate).
    """

    def __init__(
        self, rate: float, shared_axis_count: int | None = ELEMENTWISE, is_alpha: bool = False, rescale: bool = True
    ) -> None:
        super().__init__()
        self.rate = float(rate)
        self.shared_axis_count = shared_axis_count
        self.is_elementwise = shared_axis_count == ELEMENTWISE
        self.is_alpha = is_alpha
        self.scale = 1 / (1 - rate) if rescale and rate < 1 else 1.0
        self.inplace = False
        self.p = self.rate  # Networks read it from their `nn.Dropout` layers.

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """Apply dropout.

        Args:
            features: (batch, ...). It is overwritten if `inplace` is set.

        Returns:
            A tensor of the same shape.
        """
        mask = self._sample_mask(features)
        if self.is_alpha:
            gain = ((1 - self.rate) * (1 + self.rate * SELU_SATURATION**2)) ** -0.5 if self.rate < 1 else 0.0
            return gain * (torch.where(mask.bool(), features, SELU_SATURATION) - self.rate * SELU_SATURATION)
        # 0 + scale * features * mask, in one operator.
        output = features if self.inplace else None
        return torch.addcmul(features.new_zeros(()), features, mask.to(features.dtype), value=self.scale, out=output)

    def create_hash_keys(self, row_count: int) -> np.ndarray:
        """Create the keys of the next mask.

        Args:
            row_count: The length of the input's first axis. If it is no multiple of the number of items, that axis is
                not the batch, and one key is returned for the whole input.

        Returns:
            uint32, (item, 2).
        """
        assert self.draw_context is not None
        item_keys = self.draw_context.create_item_keys(self.layer_index, per_window=self.is_elementwise)
        digests = bytearray().join(_hash_key(key, HASH_KEY_BYTES) for key in item_keys)
        hash_keys = np.frombuffer(digests, "<u4").reshape(-1, 2)
        return hash_keys[:1] if row_count % len(hash_keys) else hash_keys

    def _sample_mask(self, features: torch.Tensor) -> torch.Tensor:
        """Return ones and zeros that broadcast to `features`. The draw order is channels-last, as in the kernel."""
        ndim = features.ndim
        if self.shared_axis_count is None:  # ITEMWISE
            independent_axis_count = 1
        elif self.shared_axis_count == CHANNELWISE:
            independent_axis_count = 2
        else:
            independent_axis_count = ndim - self.shared_axis_count
        shape = [*features.shape[:independent_axis_count], *[1] * (ndim - independent_axis_count)]
        if ndim > 2:
            shape.append(shape.pop(1))
        hash_keys = self.create_hash_keys(len(features))
        mask = sample_bernoulli(hash_keys, math.prod(shape) // len(hash_keys), self.rate, features.device).view(shape)
        return mask.movedim(-1, 1) if ndim > 2 else mask


def sample_bernoulli(hash_keys: np.ndarray, size: int, rate: float, device: torch.device) -> torch.Tensor:
    """Draw dropout masks.

    Args:
        hash_keys: uint32, (item, 2). Each row determines one row of the result.
        size: The number of values per item.
        rate: The probability of 0.
        device: The device of the result. A CPU and a GPU give different values.

    Returns:
        Values, (item, size), that are 0 with probability `rate` and otherwise 1.
    """
    if device.type == "cpu":
        from sigmadice.sampling.optimization import kernels  # Importing numba is slow.

        values = np.ones((len(hash_keys), size), np.float32)
        kernels.apply_norm_activation_dropout(values, values, *kernels.NO_NORM, 1.0, hash_keys, float(rate), 1.0)
        return torch.from_numpy(values)
    mask = torch.empty((len(hash_keys), size), dtype=torch.uint8, device=device)
    for row, seed in zip(mask, hash_keys.view(np.uint64).ravel().tolist(), strict=True):
        row.bernoulli_(1 - rate, generator=torch.Generator(device).manual_seed(seed))
    return mask


class SeededAttention(NoiseLayer):
    """Runs an attention layer in training mode, with torch's global generator seeded from the draw context.

    Args:
        attention: A layer whose dropout is inside one torch call, and so cannot be replaced.
    """

    def __init__(self, attention: nn.Module) -> None:
        super().__init__()
        self.attention = attention

    def __getattr__(self, name: str) -> torch.Tensor | nn.Module:
        # Transformer layers read settings such as `batch_first` from their attention.
        return super().__getattr__(name) if name == "attention" else getattr(self.attention, name)

    def forward(self, *args: object, **kwargs: object) -> object:
        """Run `attention` with its dropout enabled.

        Args:
            args: The positional arguments of the wrapped object.
            kwargs: The keyword arguments of the wrapped object.

        Returns:
            Its output.
        """
        with self.seed_global_generator(next(self.attention.parameters()).device):
            return self.attention.train()(*args, **kwargs)
