"""Toy tasks, each of which needs some feature. Random play earns about half, and the best play 1."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv

from ppg_mpi import Extension, Phase

COLOURS = np.array([[255, 0, 0], [0, 0, 255], [0, 0, 0]], np.uint8)
# By view: its space, and what it shows for the cues 0 and 1, and for none (2).
VIEWS = {
    "vector": (spaces.Box(-1, 1, (2,)), lambda cue: np.eye(3, 2)[cue]),
    "faint": (spaces.Box(-9, 9, (2,)), lambda cue: 0.5 + 2e-5 * np.eye(3, 2)[cue]),
    "offset": (spaces.Box(-np.inf, np.inf, (2,)), lambda cue: 1000 + np.eye(3, 2)[cue]),
    "image": (spaces.Box(0, 255, (8, 8, 3), np.uint8), lambda cue: COLOURS[cue]),
    "frame": (spaces.Box(0, 255, (64, 64, 3), np.uint8), lambda cue: COLOURS[cue]),
    "board": (
        spaces.Box(0, 1, (5, 5, 1), np.uint8),
        lambda cue: (np.arange(25) == 6 + 12 * cue).reshape(5, 5, 1),
    ),
    "floats": (spaces.Box(0, 255, (8, 8, 3), np.float32), lambda cue: COLOURS[cue]),
}


class Quiz(gymnasium.Env):
    """Shows one of two cues. `delay` steps later, naming it earns 1.

    With `bounds` the answer is a number, a quarter or three quarters of the way between them. With `masked`
    it is one of two legal actions out of 40, which only the mask shows. Without `pays`, only the info tells.
    With `hint`, the observation also has a part that always shows the cue.
    """

    def __init__(self, view="vector", delay=0, named=False, bounds=None, masked=False, pays=True, hint=False):
        self.delay, self.named, self.bounds, self.masked, self.pays = delay, named, bounds, masked, pays
        self.space, self.draw = VIEWS[view]
        clock = spaces.Box(0, delay + 1, (1,))
        self.observation_space = spaces.Dict(shown=self.space, time=clock) if named else self.space
        self.hint = hint
        if hint:
            self.observation_space = spaces.Dict(hint=spaces.Discrete(2), seen=self.observation_space)
        self.action_space = spaces.Box(*bounds, (2,)) if bounds else spaces.Discrete(40 if masked else 2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(2)), 0
        return self.observe({})

    def observe(self, info):
        shown = np.broadcast_to(self.draw(2 if self.time else self.cue), self.space.shape).astype(
            self.space.dtype
        )
        if self.masked:
            self.first = 2 * int(self.np_random.integers(20))
            info["action_mask"] = np.arange(40) // 2 == self.first // 2
        seen = {"shown": shown, "time": np.float32([self.time])} if self.named else shown
        return {"hint": self.cue, "seen": seen} if self.hint else seen, info

    def step(self, action):
        if self.bounds:
            share = (action - self.bounds[0]) / (self.bounds[1] - self.bounds[0])
            score = float(np.maximum(0, 1 - 2 * np.abs(share - 0.25 - self.cue / 2)).mean())
        else:
            score = float(action == self.cue + (self.first if self.masked else 0))
        self.time += 1
        over = self.time > self.delay
        obs, info = self.observe({"score": score * over})
        return obs, score * over * self.pays, over, False, info


class Jackpot(Quiz):
    """Shows no cue and has no score. It pays a thousand times as much as Quiz, by chance alone."""

    def observe(self, info):
        return np.broadcast_to(self.draw(2), self.space.shape).astype(self.space.dtype), {}

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, 1000 * reward, *rest


class Magnifier(torch.nn.Module):
    def forward(self, obs):
        return (obs - 0.5) / 2e-5


def magnified(make_encoder, obs_shape):
    """That encoder, behind a layer that makes the faint view as clear as the plain one."""
    return torch.nn.Sequential(Magnifier(), make_encoder(obs_shape))


def next_step_quizzes(num_envs, seed):
    """Behind a wrapper, so that it spends a step on each reset."""
    envs = gymnasium.vector.SyncVectorEnv([Quiz] * num_envs)
    return gymnasium.vector.VectorWrapper(envs)


class Windfall(Quiz):
    """The quiz, with a large reward that no action changes. Only the part `luck` foretells it."""

    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Dict(luck=spaces.Box(-1, 1, (1,)), seen=self.space)

    def observe(self, info):
        self.luck = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return {"luck": self.luck, "seen": super().observe(info)[0]}, info

    def step(self, action):
        windfall = 100 * self.luck.item()
        obs, reward, *rest = super().step(action)
        return obs, reward + windfall, *rest


class NoForesight(Windfall):
    def observe(self, info):
        return super().observe(info)[0] | {"luck": np.zeros(1, np.float32)}, info


class TorchQuiz:
    """The quiz as a simulator of tensors, which draws from the global generator and reuses its buffers."""

    single_action_space = spaces.Discrete(2)

    def __init__(self, num_envs, seed, device="cpu"):
        self.num_envs, self.cue = num_envs, torch.zeros(num_envs, 1, device=device)

    def reset(self, *, seed):
        torch.manual_seed(seed)
        return self.observe(), {}

    def observe(self):
        return {"policy": self.cue.bernoulli_(), "critic": -self.cue}

    def step(self, action):
        score = (action == self.cue[:, 0]).float()
        return self.observe(), score, score >= 0, score < 0, {"score": score, "log": {"right": score.mean()}}


class Lease:
    """Like mjlab, without automatic resets. A field pays 1 a step, for the 3 steps of its lease.

    An action above 0 sells it for 3. That is right only because the lease ends.
    """

    single_action_space = spaces.Box(-100, 100, (1,))
    max_episode_length = 3

    def __init__(self, num_envs, seed):
        self.cfg = {"is_finite_horizon": True, "auto_reset": False}
        self.num_envs = num_envs
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long)

    def reset(self, *, seed=None, env_ids=slice(None)):
        self.episode_length_buf[env_ids] = 0
        return self.observe(), {}

    def observe(self):
        age = self.episode_length_buf[:, None] / 3
        return {"actor": age, "teacher": -age}

    def step(self, action):
        self.episode_length_buf += 1
        sold = action[:, 0] > 0
        return self.observe(), 1 + 2.0 * sold, sold, self.episode_length_buf >= 3, {"score": sold}


class Relay(ParallelEnv):
    """Runner i is there for the steps i and i + 1, and at each is shown a cue, and paid for naming it.

    The last is cut off by a time limit, and the reserve never runs. With `luck`, all get a large reward that
    only the state foretells. Of three actions, the mask forbids the last.
    """

    possible_agents = ("first", "second", "third", "reserve")

    def __init__(self, luck=0, foretold=True):
        self.luck, self.foretold = luck, foretold

    def observation_space(self, agent):
        return spaces.Discrete(2)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def state(self):
        return np.float32([self.windfall * self.foretold])

    def reset(self, seed=None, options=None):
        self.rng, self.time = np.random.default_rng(seed), 0
        self.deal()
        return self.cues, {agent: {"action_mask": [1, 1, 0]} for agent in self.agents}

    def deal(self):
        self.agents = list(self.possible_agents[:3][max(0, self.time - 1) : self.time + 1])
        self.cues = {agent: self.rng.integers(2) for agent in self.possible_agents[:3]}
        self.windfall = self.rng.uniform(-1, 1)

    def step(self, actions):
        assert list(actions) == self.agents
        scores = {agent: float(action == self.cues[agent]) for agent, action in actions.items()}
        rewards = {agent: score + self.luck * self.windfall for agent, score in scores.items()}
        self.time += 1
        self.deal()
        gone = {agent: agent not in self.agents for agent in actions}
        infos = {agent: {"score": scores.get(agent), "action_mask": [1, 1, 0]} for agent in self.cues}
        return self.cues, rewards, gone | {"third": False}, {"third": self.time == 4}, infos


class Lock(gymnasium.Env):
    """Pays after `length` right actions in a row, which chance hardly finds. Options give a head start."""

    action_space = spaces.Discrete(3)

    def __init__(self, length=10):
        self.length, self.observation_space = length, spaces.Discrete(length + 1)

    def reset(self, *, seed=None, options=None):
        self.place = self.start = (options or {}).get("place", 0)
        return self.place, {}

    def step(self, action):
        right = action == self.place % 3
        self.place += int(right)
        opened = self.place == self.length
        return (
            self.place,
            float(opened),
            opened or not right,
            False,
            {} if self.start else {"score": float(opened)},
        )


class Scaled(Extension):
    def __init__(self, model, weight):
        self.weight = weight

    def reward(self, batch):
        return self.weight * batch.reward


class FromInfo(Extension):
    info_keys = ("score",)

    def reward(self, batch):
        return batch.info["score"]


class HeadStart(Extension):
    """Begins at each of the lock's places in turn, or now and then at its start."""

    def episode_options(self):
        count = self.worker_state["episodes"] = self.worker_state.get("episodes", 0) + 1
        return None if torch.rand(()) < 0.1 else {"place": count % 10}


class Copier(Extension):
    """Learns, in a phase alone, to repeat the actions that were rewarded."""

    def __init__(self, model):
        self.model = model

    def phases(self):
        optimizer = torch.optim.Adam(self.model.parameters(), 0.01)
        return [Phase("copy", self.copy_loss, optimizer, keep=3, updates=3, steps=24)]

    def copy_loss(self, model, batch):
        self.worker_state["calls"] = self.worker_state.get("calls", 0) + 1
        log_prob = model.distribution.log_prob(model.run(batch).policy, batch.action)
        return {"loss": -(batch.reward * log_prob).mean(), "calls": self.worker_state["calls"]}


class Slider(gymnasium.Env):
    """Eight steps along a line. Going right is what counts, but without `pays` only the info says so."""

    observation_space, action_space = spaces.Box(-9, 9, (1,)), spaces.Discrete(2)

    def __init__(self, pays=True):
        self.pays = pays

    def reset(self, *, seed=None, options=None):
        self.place = self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.place, self.time = self.place + 2 * action - 1, self.time + 1
        info = {"score": (self.place + 8) / 16}
        return np.float32([self.place]), float(action * self.pays), False, self.time == 8, info


class Needle(Quiz):
    """Level 0 is the quiz. The other 39 are ten steps in which nothing matters."""

    def reset(self, *, seed=None, options=None):
        shown = super().reset(seed=seed)
        self.level = (options or {}).get("level", int(self.np_random.integers(40)))
        self.time = int(self.level > 0)
        return self.observe({}) if self.level else shown

    def step(self, action):
        if not self.level:
            obs, reward, *ends, info = super().step(action)
            return obs, 2 * reward - 1, *ends, info | {"level": 0}
        self.time += 1
        return self.observe({})[0], 0.0, self.time > 10, False, {"level": self.level}


gymnasium.register("Slider-v0", Slider)


def normalised(**options):
    """A quiz behind Gymnasium's running statistics."""
    return gymnasium.wrappers.NormalizeReward(gymnasium.wrappers.NormalizeObservation(Quiz(**options)))


class Brittle(Quiz):
    """One step in 50 breaks it for good: it then raises an exception, or pays NaN."""

    is_broken = False

    def step(self, action):
        self.is_broken |= self.np_random.random() < 0.02
        if self.is_broken and self.cue:
            raise RuntimeError("The solver diverged.")
        obs, reward, *rest = super().step(action)
        return obs, np.nan if self.is_broken else reward, *rest
