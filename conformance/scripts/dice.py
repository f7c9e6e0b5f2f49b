"""Seeded random choices."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from folders import Array

T = TypeVar("T")


class Unfit(Exception):
    """A randomly chosen step does not suit the value that it was given."""


def require(condition: bool) -> None:
    if not condition:
        raise Unfit


class Dice:
    def __init__(self, *seed: int) -> None:
        self.generator = np.random.default_rng(seed)

    def between(self, low: int, high: int) -> int:
        """Both ends are included."""
        return int(self.generator.integers(low, high + 1))

    def several(self, count: int, low: int, high: int) -> list[int]:
        return [self.between(low, high) for _ in range(count)]

    def chance(self, probability: float = 0.5) -> bool:
        return bool(self.generator.random() < probability)

    def pick(self, choices: Sequence[T]) -> T:
        return choices[self.between(0, len(choices) - 1)]

    def shuffled(self, count: int) -> list[int]:
        return [int(index) for index in self.generator.permutation(count)]

    def axis(self, rank: int) -> int:
        return self.between(-rank, rank - 1)

    def axes(self, rank: int) -> list[int]:
        """Distinct axes, some counted from the end."""
        return [a - rank * self.chance() for a in self.shuffled(rank)[: self.between(1, rank)]]

    def divisor(self, number: int) -> int:
        return self.pick([d for d in range(1, number + 1) if number % d == 0])

    def broadcastable(self, shape: Sequence[int]) -> list[int]:
        return [self.pick([1, size]) for size in shape[self.between(0, len(shape)) :]]

    def normal(self, *shape: int, scale: float = 1.0) -> Array:
        return np.asarray(self.generator.normal(0, scale, shape), np.float32)

    def positive(self, *shape: int) -> Array:
        return np.asarray(self.generator.uniform(0.5, 1.5, shape), np.float32)

    def weights(self, *shape: int) -> Array:
        """Scaled so that sums over all axes but the first keep their input's variance."""
        return self.normal(*shape, scale=float(np.prod(shape[1:])) ** -0.5)

    def indices(self, shape: Sequence[int], low: int, high: int) -> Array:
        return np.asarray(self.generator.integers(low, high + 1, tuple(shape)))
