"""Small games of two players, in both of PettingZoo's forms."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

PLAYERS = ["first", "second"]


class Riddles(AECEnv):
    """In turn, each player is shown a cue and names it. Only the game's last move pays: a player wins what
    it had more right than the other. The third action is illegal.

    The observation is the cue, the seat and the move's number. With `times_out`, the end is a time limit.
    With `breaks_at`, that move of its life raises.
    """

    possible_agents = PLAYERS

    def __init__(self, moves=2, times_out=False, shared=False, breaks_at=None):
        super().__init__()
        self.metadata = {}
        self.moves, self.times_out, self.shared, self.breaks_at = moves, times_out, shared, breaks_at
        self.age = 0

    def observation_space(self, agent):
        return spaces.Dict(observation=spaces.Box(-1, 99, (3,)), action_mask=spaces.Box(0, 1, (3,), np.int8))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.cues = np.random.default_rng(seed).integers(2, size=self.moves + 1)
        self.agents = list(PLAYERS)
        self.rewards, self._cumulative_rewards, self.right = (dict.fromkeys(PLAYERS, 0) for _ in range(3))
        self.terminations, self.truncations = (dict.fromkeys(PLAYERS, False) for _ in range(2))
        self.infos = {agent: {} for agent in PLAYERS}
        self.time, self.agent_selection = 0, PLAYERS[0]

    def observe(self, agent):
        seen = np.float32([2 * self.cues[self.time] - 1, PLAYERS.index(agent), self.time])
        return {"observation": seen, "action_mask": np.int8([1, 1, 0])}

    def step(self, action):
        assert action in (0, 1)
        self.age += 1
        if self.age == self.breaks_at:
            raise RuntimeError("the table fell over")
        self.right[self.agent_selection] += int(action == self.cues[self.time])
        self.time += 1
        self.agent_selection = PLAYERS[self.time % 2]
        if self.time == self.moves:
            first, second = self.right.values()
            paid = [first + second] * 2 if self.shared else [first - second, second - first]
            self.rewards = dict(zip(PLAYERS, paid, strict=True))
            (self.truncations if self.times_out else self.terminations).update(dict.fromkeys(PLAYERS, True))
            self.infos = {agent: {"score": first / (self.moves / 2)} for agent in PLAYERS}

    def close(self):
        pass


class Duel(ParallelEnv):
    """Both players name their cues at once, and one who alone is right wins 1."""

    def __init__(self, names=PLAYERS):
        self.metadata = {}
        self.possible_agents = list(names)

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        cues = np.random.default_rng(seed).integers(2, size=len(self.agents))
        self.obs = {agent: np.float32([2 * cue - 1]) for agent, cue in zip(self.agents, cues, strict=True)}
        return self.obs, {agent: {} for agent in self.agents}

    def step(self, actions):
        right = {agent: float(action == (self.obs[agent][0] > 0)) for agent, action in actions.items()}
        rewards = {agent: 2 * (own - np.mean(list(right.values()))) for agent, own in right.items()}
        self.agents = []
        infos = {agent: {"score": own} for agent, own in right.items()}
        return self.obs, rewards, dict.fromkeys(right, True), dict.fromkeys(right, False), infos
