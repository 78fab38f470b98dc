"""PettingZoo's parallel environments as a VecEnv, with a row for each possible agent of each environment."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from ppg_mpi.envs.actions import ActionSpec
from ppg_mpi.envs.gym import GymEnvs, describe
from ppg_mpi.envs.masks import Masks, refuse_a_late_mask, with_masks
from ppg_mpi.envs.observations import ObservationSpec
from ppg_mpi.envs.own_rewards import as_one_number, tap_rewards
from ppg_mpi.envs.protocol import EpisodeOptions, Step
from ppg_mpi.envs.wrapper_state import WrapperState
from ppg_mpi.errors import InputError, SharedError


class Turn(NamedTuple):
    """One environment's step, with an entry for each possible agent."""

    real: np.ndarray  # For each agent, whether this step is part of one of its episodes and not padding.
    reward: np.ndarray
    ended: np.ndarray
    timed_out: np.ndarray
    obs: np.ndarray  # The agents' encoded observations after this step, from before any automatic reset.
    infos: list[Mapping[str, Any]]


class Team:
    """Presents a ParallelEnv as one Gymnasium environment, so that GymEnvs can seed, save and replay it.

    The observation is the bytes of all agents' encoded observations, and `info["turn"]` is a Turn.

    An agent's episode lasts from its first step until the environment reports it terminated or truncated, or
    has no agents left. While an agent is temporarily absent, it keeps its last observation and its actions
    are dropped. Those steps are still trained on, because they carry later rewards back to the actions that
    earned them. With `env_version` 1, an absence ends the agent's episode.
    """

    def __init__(self, env: Any, masked: bool | None, with_state: bool, version: int) -> None:
        self.env = env
        self.metadata = getattr(env, "metadata", {})
        self.agents = agents_of(env)
        self.own_rewards = tap_rewards(env)
        common_spec(env, "observation", ObservationSpec.from_space)
        self.action_spec = common_spec(env, "action", ActionSpec.from_space)
        own = env.observation_space(self.agents[0])
        self._with_state = with_state and "state" not in getattr(own, "spaces", {})
        both = {"own": own} | ({"state": _state_space(env)} if self._with_state else {})
        self._spec = ObservationSpec.from_space(spaces.Dict(both) if self._with_state else own)
        # Drop the "own" key, added to pair an agent's observation with the global state, so that a policy's
        # `act` takes the observation as the environment gives it.
        parts = [
            replace(part, path=part.path[1:]) if self._with_state and part.path[0] == "own" else part
            for part in self._spec.parts
        ]
        self.observation_spec = replace(self._spec, parts=tuple(parts))
        self._lets_agents_wait = version > 1
        self._wants_masks = masked
        self.masks: Masks | None = None
        # Whether it is an error for a step to give an action mask, since the first reset gave none. It is
        # None before that reset.
        self._awaits_a_mask: bool | None = None
        self.obs = np.zeros((len(self.agents), *self._spec.shape), self._spec.dtype)
        self.observation_space = spaces.Box(0, 255, (self.obs.nbytes,), np.uint8)
        width = len(self.action_spec.choices) + self.action_spec.numbers
        self.action_space = spaces.Box(-np.inf, np.inf, (len(self.agents), width), np.float64)

    def reset(self, *, seed: int, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        """Reset the environment, and return all agents' observations as bytes, with an empty info."""
        obs, infos = self.env.reset(seed=seed, options=options)
        if not self.env.agents:
            raise InputError(
                "The PettingZoo environment has no agents after its reset. Make its reset put one or more in "
                "env.agents."
            )
        if self._awaits_a_mask is None:
            first = self.env.agents[0]
            spec = with_masks(self.action_spec, self._wants_masks, obs.get(first), infos.get(first), self.env)
            self.action_spec = spec
            self.masks = Masks(spec, len(self.agents)) if spec.masked else None
            self._awaits_a_mask = self._wants_masks is None and not spec.masked and bool(spec.choices)
        self._running = self._flags(self.env.agents)  # For each agent, whether it is in an episode.
        # For each agent, whether its episode has ended although `env.agents` still lists it.
        self._lingering = self._flags(())
        self.obs = np.zeros_like(self.obs)
        self._read_observations(obs, infos, self.env.agents, self._running)
        return self.obs.view(np.uint8).ravel(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Apply an (agents, components) array of actions. The returned reward is the agents' sum."""
        agents = self.agents
        chosen = action[:, 0] if self.action_spec.kind == "discrete" else action
        actions = {agents[at]: self.action_spec.decode(chosen[at]) for at in np.flatnonzero(self._present)}
        if self.action_spec.kind == "discrete":
            actions = {agent: int(choice) for agent, choice in actions.items()}
        if self.own_rewards:
            self.own_rewards.clear()
        obs, rewards, terminations, truncations, infos = self.env.step(actions)
        terminated = np.array([bool(terminations.get(one)) for one in agents])
        truncated = np.array([bool(truncations.get(one)) for one in agents])
        flagged = terminated | truncated
        # The game is over when every listed agent is terminated or truncated. Some PettingZoo environments
        # keep listing finished agents, flagged at every step, and others bring them back for a new episode.
        over = all(terminations.get(one) or truncations.get(one) for one in self.env.agents)
        staying = [] if over else self.env.agents
        present = self._flags(staying)
        real = self._running & ~(self._lingering & flagged)
        if self._lets_agents_wait:
            ended = real & (flagged | over)
            # An agent that is absent when the game ends counts as truncated if any other agent was truncated.
            timed_out = ended & ~terminated & (truncated | (truncated & real).any())
            self._lingering = present & flagged
        else:
            ended = real & (flagged | ~present)
            timed_out = real & truncated & ~terminated
        self._running = present | (real & ~ended)
        reward = np.array([np.asarray(rewards.get(one, 0)).item() for one in agents], np.float32) * real
        own = self.own_rewards.total(rewards) if self.own_rewards else rewards
        self.score = np.array([as_one_number(own.get(one, 0), 0) for one in agents], np.float32) * real
        self._read_observations(obs, infos, staying, real)
        final = self.obs.copy()
        self.obs[~self._running] = 0
        turn = Turn(real, reward, ended, timed_out, final, [dict(infos.get(one) or {}) for one in agents])
        return self.obs.view(np.uint8).ravel(), float(reward.sum()), over, False, {"turn": turn}

    def _flags(self, names: Any) -> np.ndarray:
        return np.array([one in names for one in self.agents])

    def _read_observations(self, obs: Any, infos: Any, present: list[Any], others: np.ndarray) -> None:
        """Record which agents are `present`, and encode their observations and masks.

        `others` flags further agents, whose observations are encoded if the environment gave any.
        """
        if strange := [one for one in present if one not in self.agents or one not in obs]:
            raise SharedError(
                f"The PettingZoo environment has the agent {strange[0]}, but not in its possible_agents or "
                "not among its observations. It must be in both."
            )
        self._present = self._flags(present)
        shown = self._present | (others & self._flags(obs))
        self.obs = self.obs.copy()
        state = self.env.state() if self._with_state and shown.any() else None
        for at, agent in enumerate(self.agents):
            if shown[at]:
                self.obs[at] = self._spec.encode(
                    {"own": obs[agent], "state": state} if self._with_state else obs[agent]
                )
            if self._awaits_a_mask:
                refuse_a_late_mask(infos.get(agent))
            if self.masks and self._present[at]:
                self.masks.read(at, obs[agent], infos.get(agent), self.env)
            # Allow every action for an absent agent, whose action is dropped, and for an agent with no legal
            # action, which is waiting for its turn.
            if self.masks and not (self._present[at] and self.masks.legal[at].any()):
                self.masks.legal[at] = True

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


class PettingZooEnvs:
    """The base class of batches of parallel and of turn-based PettingZoo environments.

    `adapt` wraps each of the `count` results of `make` as a Gymnasium environment, for GymEnvs to step.
    """

    on_resume = GymEnvs.on_resume

    def __init__(self, make: Callable[[], Any], adapt: Callable[[Any], Any], count: int, seed: int) -> None:
        self._games: list[Any] = []
        self._envs = GymEnvs(partial(self._add_game, make, adapt), count, seed, False)
        self.carryovers = self._envs.carryovers
        self.wrappers = self._envs.wrappers
        first = self._games[0]
        self.observation_spec: ObservationSpec = first.observation_spec
        self.action_spec: ActionSpec = first.action_spec
        self.description = describe(first.env)
        self.frames_per_second = self._envs.frames_per_second

    def _add_game(self, make: Callable[[], Any], adapt: Callable[[Any], Any]) -> Any:
        env = make()
        if any(game.env is env for game in self._games):
            raise InputError(
                "env_fn returned the same environment twice. It must make a new one at each call."
            )
        self._games.append(adapt(env))
        return self._games[-1]

    @property
    def unsaved(self) -> list[str]:
        return self._envs.unsaved

    @property
    def needs_no_replay(self) -> bool:
        return self._envs.needs_no_replay

    def action_mask(self) -> np.ndarray:
        return np.concatenate([game.masks.legal for game in self._games if game.masks])

    def choose_episodes(self, options: EpisodeOptions) -> None:
        self._envs.choose_episodes(options)

    def adopt_wrappers(self, state: WrapperState, frozen: bool) -> list[str]:
        return self._envs.adopt_wrappers(state, frozen)

    def start_afresh(self, state: dict[str, Any] | None, seed: int) -> None:
        self._envs.start_afresh(state, seed)

    def render(self) -> np.ndarray:
        return self._envs.render()

    def state_dict(self) -> dict[str, Any]:
        return self._envs.state_dict()

    def load_state_dict(self, state: dict[str, Any], heartbeat: Callable[[], None] = lambda: None) -> bool:
        return self._envs.load_state_dict(state, heartbeat)

    def close(self) -> None:
        self._envs.close()


class TeamEnvs(PettingZooEnvs):
    """A batch of `count` parallel PettingZoo environments.

    `num_envs` is the number of rows, which is `count` times the number of possible agents. While an agent is
    not in an episode, its row is all zeros and not `real`.
    """

    def __init__(
        self,
        make: Callable[[], Any],
        count: int,
        seed: int,
        masked: bool | None,
        with_state: bool,
        version: int,
    ) -> None:
        super().__init__(
            make, partial(Team, masked=masked, with_state=with_state, version=version), count, seed
        )
        self.agents = list(map(str, self._games[0].agents))
        self.num_envs = count * len(self.agents)

    def observe(self) -> np.ndarray:
        return np.concatenate([team.obs for team in self._games])

    def step(self, action: np.ndarray) -> Step:
        whole = self._envs.step(action.reshape(len(self._games), -1))
        # For each environment, whether this step ended its game (no agent is left), so that it was reset.
        self.over = whole.done
        turns = [whole.info_of(index)["turn"] for index in range(len(self._games))]
        *columns, by_team = zip(*turns, strict=True)
        real, reward, ended, timed_out, obs = map(np.concatenate, columns)
        infos = [info for of_team in by_team for info in of_team]
        score = np.concatenate([team.score for team in self._games])
        return Step(reward, ended & ~timed_out, timed_out, real, obs, infos.__getitem__, score)


def agents_of(env: Any) -> list[Any]:
    """Return a PettingZoo environment's possible agents. Raise InputError if it has none."""
    if not env.possible_agents:
        raise InputError(
            "The PettingZoo environment has no possible_agents. List all that can appear in that attribute."
        )
    return list(env.possible_agents)


def common_spec(env: Any, kind: str, read: Callable[[Any], Any]) -> Any:
    """Return `read(space)` for the agents' "observation" or "action" space, which must be equal for all."""
    first, *others = env.possible_agents
    space_of = getattr(env, f"{kind}_space")
    for agent in others:
        if read(space_of(agent)) != read(space_of(first)):
            raise InputError(
                f"One policy plays all agents, but {first} has the {kind} space {space_of(first)} and "
                f"{agent} has {space_of(agent)}. Pad them to one space, as SuperSuit's wrappers do."
            )
    return read(space_of(first))


def _state_space(env: Any) -> Any:
    if (space := getattr(env, "state_space", None)) is not None:
        return space
    try:
        env.reset(seed=0)
        return spaces.Box(-np.inf, np.inf, np.shape(env.state()))
    except (NotImplementedError, AttributeError):
        raise InputError(
            "critic_obs=state needs the environment's state(), which it lacks. Add that method, or leave "
            "state out of critic_obs."
        ) from None
