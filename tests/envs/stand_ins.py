"""Environments with the habits of other libraries. They import nothing of ours, so a release runs them."""

from types import SimpleNamespace

import numpy as np
import torch
from gymnasium import spaces


class Lab:
    """As in mjlab; with `stale`, the log is kept between resets, as in Isaac Lab.

    Each step pays 1. Environment i fails at its step `falls[i]`, and otherwise times out after `limit`.
    """

    def __init__(self, num_envs, seed, limit=6, falls=(), stale=False, bound=1, clock=True, **cfg):
        self.num_envs = num_envs
        self.cfg = SimpleNamespace(**{"is_finite_horizon": False, "auto_reset": True} | cfg)
        self.single_action_space = spaces.Box(-bound, bound, (1,))
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long)
        self.max_episode_length = limit if clock else None
        self.limit = limit
        self.falls = torch.tensor([*falls, *[-1] * num_envs][:num_envs])
        self.stale = stale
        self.extras = {"log": {}}
        self.resets = 0
        self.sent = torch.zeros(num_envs, 1)

    def observe(self):
        time = self.episode_length_buf[:, None].float()
        return {"actor": time, "teacher": -time + self.sent.reshape(self.num_envs, -1)[:, :1]}

    def reset(self, *, seed=None, env_ids=None, options=None):
        self.resets += 1
        self.extras["log"] = {}
        self.restart(torch.arange(self.num_envs) if env_ids is None else env_ids)
        return self.observe(), self.extras

    def restart(self, ids):
        fell = self.episode_length_buf[ids] == self.falls[ids]
        self.extras["log"] |= {
            "survived": 1 - fell.float().mean(),
            "Episode_Termination/fell": int(fell.sum()),
        }
        self.episode_length_buf[ids] = 0

    def step(self, action):
        self.sent = action
        self.episode_length_buf += 1
        if not self.stale:
            self.extras["log"] = {}
        self.extras["log"]["age"] = self.episode_length_buf[-1].float()
        fell = self.episode_length_buf == self.falls
        late = self.episode_length_buf >= self.limit
        if self.cfg.auto_reset and (fell | late).any():
            self.restart((fell | late).nonzero()[:, 0])
        return self.observe(), torch.ones(self.num_envs), fell, late, self.extras


class WrappedForRslRl:
    def __init__(self, num_envs, seed, clip_actions=None, **options):
        self.env = self.unwrapped = Lab(num_envs, seed, **options)
        self.num_envs = num_envs
        self.num_actions = 1
        self.clip_actions = clip_actions
        self.reset()

    def reset(self):
        return self.env.reset()

    def get_observations(self):
        return self.env.observe()

    def step(self, action):
        obs, reward, fell, late, extras = self.env.step(action)
        time_outs = {} if self.env.cfg.is_finite_horizon else {"time_outs": late}
        return obs, reward, (fell | late).long(), extras | time_outs


class Skills:
    """A ManiSkillVectorEnv. Environment 0 succeeds at every second step, and the others time out after 6."""

    single_action_space = spaces.Box(-1, 1, (1,))
    metadata = {"autoreset_mode": "SameStep"}  # noqa: RUF012
    ignore_terminations = False

    def __init__(self, num_envs, seed, auto_reset=True, reconfiguration_freq=1):
        self.num_envs = num_envs
        self.auto_reset = auto_reset
        self.elapsed_steps = torch.zeros(num_envs, dtype=torch.int32)
        self.reconfiguration_freq = reconfiguration_freq
        self._max_episode_steps = 6

    def reset(self, *, seed=None, options=None):
        self.elapsed_steps[(options or {}).get("env_idx", slice(None))] = 0
        return self.elapsed_steps[:, None].float(), {}

    def step(self, action):
        self.elapsed_steps += 1
        obs = self.elapsed_steps[:, None].float()
        won = (self.elapsed_steps >= 2) & (torch.arange(self.num_envs) == 0)
        late = self.elapsed_steps >= 6
        info = {"episode": {"success_once": won}}
        if self.auto_reset and (won | late).any():
            info = {"final_observation": obs, "final_info": info, "_final_info": won | late}
            obs, _ = self.reset(options={"env_idx": (won | late).nonzero()[:, 0]})
        return obs, torch.ones(self.num_envs), won, late, info


class Puffer:
    """PufferLib's Serial. The episodes of row i take 2 + i steps. Empty infos are left out of the list."""

    single_observation_space = spaces.Box(0, 99, (1,))
    single_action_space = spaces.Discrete(2)

    def __init__(self, num_envs, seed, emulated=True):
        self.num_agents = num_envs
        self.emulated = emulated
        self.lengths = 2 + np.arange(num_envs)

    def reset(self, seed=None):
        self.time = np.zeros(self.num_agents, np.float32)
        return self.time[:, None], []

    def step(self, action):
        resets = self.time == self.lengths
        self.time = (self.time + 1) * ~resets
        ended = self.time == self.lengths
        infos = [{"won": {"length": length}} for length in self.lengths[ended]]
        if not self.emulated:
            self.time[ended] = 0
            infos = [{"won": {"length": self.lengths[ended].mean()}, "n": ended.sum()}] if infos else []
        return self.time[:, None], 1.0 * ~resets, ended, np.zeros_like(ended), infos


class Errand:
    """A ParallelEnv of five steps. After the first, the runner is away for two.

    On its return it is paid 1 if its first action named the cue. The guard earns 1 a step, and is terminated
    at the second. If it `lingers`, it stays in the list and is flagged again and again.
    """

    possible_agents = ("runner", "guard", "clerk")

    def __init__(self, lingers=False, returns=True):
        self.lingers = lingers
        self.returns = returns

    def observation_space(self, agent):
        return spaces.Box(-1, 5, (2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.cue = int(np.random.default_rng(seed).integers(2))
        self.time = 0
        self.agents = list(self.possible_agents)
        return self.observe(self.agents), self.infos()

    def observe(self, agents):
        return {agent: np.float32([self.time, 0 if self.time else 2 * self.cue - 1]) for agent in agents}

    def infos(self):
        return {agent: {"action_mask": [1, 1]} for agent in self.possible_agents}

    def step(self, actions):
        assert list(actions) == self.agents
        if not self.time:
            self.fee = float(actions["runner"] == self.cue)
        self.time += 1
        listed = ["runner"] * (self.time > 2 and self.returns) + ["guard"] * (self.time <= 2 or self.lingers)
        listed.append("clerk")
        rewards = {one: {"runner": self.fee * (self.time == 3), "guard": 1}.get(one, 0) for one in listed}
        terminations = {one: one == "guard" and self.time >= 2 for one in listed}
        truncations = {one: self.time == 5 and one != "guard" for one in listed}
        self.agents = [one for one in listed if self.time < 5 and (self.lingers or not terminations[one])]
        return self.observe(listed), rewards, terminations, truncations, self.infos()

    def close(self):
        pass
