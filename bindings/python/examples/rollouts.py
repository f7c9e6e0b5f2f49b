"""Rollout workers share one policy, which runs their observations in batches."""

import multiprocessing
import tempfile
from pathlib import Path

import burst
import numpy as np
from numpy.typing import NDArray

WORKERS, STEPS = 8, 300


class Policy:
    """Stands in for a PyTorch module: steers a point towards the origin."""

    def __init__(self) -> None:
        self.weights = np.array([[-1, 0], [0, -1], [-2, 0], [0, -2]], np.float32)
        self.batch_sizes: list[int] = []

    def __call__(self, observation: NDArray[np.float32]) -> NDArray[np.float32]:
        self.batch_sizes.append(len(observation))
        action: NDArray[np.float32] = np.tanh(observation @ self.weights)
        return action


def rollout(policy: burst.InferenceSession, seed: int) -> float:
    """One episode. Returns the distance from the origin at its end."""
    state = np.random.default_rng(seed).uniform(-1, 1, (1, 4)).astype(np.float32)
    for _ in range(STEPS):
        (action,) = policy.run(None, {"observation": state})
        state[:, 2:] += 0.1 * action
        state[:, :2] += 0.1 * state[:, 2:]
    return float(np.linalg.norm(state[:, :2]))


def main() -> None:
    policy = Policy()
    with tempfile.TemporaryDirectory() as folder, multiprocessing.Pool(WORKERS) as pool:
        socket = Path(folder, "policy.sock")
        server = burst.Server(socket)
        server.add(
            policy,
            name="policy",
            inputs={"observation": (np.float32, [None, 4])},
            outputs={"action": (np.float32, [None, 2])},
            batching=burst.Batching(max_size=WORKERS),
        )
        # The learner stays in this process, and can change the weights between calls.
        with server:
            # A session pickles as its address.
            session = burst.InferenceSession("policy", socket=socket)
            distances = pool.starmap(rollout, [(session, seed) for seed in range(WORKERS)])
    print(f"{sum(distance < 0.01 for distance in distances)} of {WORKERS} reached the origin")
    print(f"{sum(policy.batch_sizes)} observations in {len(policy.batch_sizes)} batches")


if __name__ == "__main__":
    main()
