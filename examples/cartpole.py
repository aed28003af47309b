"""Policy gradients on CartPole: workers play episodes with shared, versioned weights.

    python examples/cartpole.py

Each worker keeps one environment. The weights go to each host once for each version, however
many episodes use them.
"""

import sys

import gymnasium
import numpy as np

import coordinator

MAX_VERSIONS, EPISODES, DISCOUNT, RATE = 100, 24, 0.99, 0.5
SCALE = np.array([2.4, 1.0, 0.1, 0.7])  # brings the four observations to about the same size
SOLVED = gymnasium.spec("CartPole-v1").reward_threshold


def play(env, policy):
    """One episode: the version played, and the gradient of each action's log-probability."""
    version, weights = policy
    rng = coordinator.current().rng  # the same numbers again if this episode is retried
    observation, _ = env.reset(seed=int(rng.integers(2**31)))
    gradients, is_over = [], False
    while not is_over:
        features = observation / SCALE
        chance = (1 + np.tanh(features @ weights / 2)) / 2
        action = int(rng.random() < chance)
        gradients.append((action - chance) * features)
        observation, _, fell, timed_out, _ = env.step(action)
        is_over = fell or timed_out
    return version, np.array(gradients)


def direction(episodes):
    """REINFORCE. Each step earns 1, so an episode's returns follow from its length."""
    left = np.concatenate([np.arange(len(episode), 0, -1) for episode in episodes])
    returns = 1 - DISCOUNT**left
    gradient = (returns - returns.mean()) @ np.concatenate(episodes)
    return gradient / np.linalg.norm(gradient)


def main():
    with coordinator.Coordinator(workers=2, seed=0) as c:
        env = c.per_worker(lambda worker: gymnasium.make("CartPole-v1"), lambda env: env.close())
        policy = c.share((0, weights := np.zeros(4)))

        def rollouts(count, version):
            played = c.fetch([c.schedule(play, env, policy) for _ in range(count)])
            assert all(seen == version for seen, _ in played), "an episode saw stale weights"
            episodes = [episode for _, episode in played]
            return episodes, np.mean([len(episode) for episode in episodes])

        for version in range(MAX_VERSIONS):
            episodes, reward = rollouts(EPISODES, version)
            print(f"version {version}: mean reward {reward:.0f}")
            if reward >= 495:
                break
            weights = weights + RATE * direction(episodes)
            policy.set((version + 1, weights))
        else:
            return False
        _, reward = rollouts(100, version)

    print(f"Mean reward {reward:.0f} over 100 fresh episodes; {SOLVED:.0f} counts as solved")
    return reward >= SOLVED


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
