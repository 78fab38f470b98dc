"""Tasks that need memory, as factories: --env_name scripts.examples.memory_tasks:NAME."""

import gymnasium
from gymnasium import spaces, wrappers


def cartpole_without_velocities():
    env = gymnasium.make("CartPole-v1")
    low = env.observation_space.low[::2]
    high = env.observation_space.high[::2]
    return wrappers.TransformObservation(env, lambda obs: obs[::2], spaces.Box(low, high))


class MiniGridMemory(gymnasium.Wrapper):
    """Needs minigrid. The view's cells are kinds of object, not pixels, and only the three moves are kept."""

    def __init__(self):
        env = gymnasium.make("minigrid:MiniGrid-MemoryS7-v0")
        kinds = spaces.MultiDiscrete([[11] * 7] * 7)
        super().__init__(wrappers.TransformObservation(env, lambda obs: obs["image"][..., 0], kinds))
        self.action_space = spaces.Discrete(3)

    def step(self, action):
        obs, reward, terminated, truncated, _ = self.env.step(action)
        return obs, reward, terminated, truncated, {"success": reward > 0}
