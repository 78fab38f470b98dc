"""Functions that the fixtures' runs were given. Like the fixtures, they never change."""

import gymnasium
import torch


def short_pendulum():
    return gymnasium.make("Pendulum-v1", max_episode_steps=3)


def short_pendulums(num_envs, seed):
    return gymnasium.vector.SyncVectorEnv([short_pendulum] * num_envs)


def short_carts(num_envs, seed):
    """This kind spends a step on each reset."""
    return gymnasium.make_vec("CartPole-v1", num_envs, max_episode_steps=3)


def linear_encoder(obs_shape, width):
    return torch.nn.Linear(obs_shape[0], width)
