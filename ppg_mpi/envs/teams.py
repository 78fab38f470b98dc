"""PettingZoo's parallel environments as a VecEnv, with a row for each possible agent of each."""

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

    real: np.ndarray  # whether the step belongs to an episode of the agent
    reward: np.ndarray
    ended: np.ndarray
    timed_out: np.ndarray
    obs: np.ndarray  # encoded, and from before any reset
    infos: list[Mapping[str, Any]]


class Team:
    """A ParallelEnv in the shape of one Gymnasium environment, so that GymEnvs can seed, save and replay it.

    Its observation is the bytes of all agents' encoded ones. Its info has the Turn.

    An agent's episode lasts from its first step until the environment flags it, or has no agent left. While
    it sits out, it goes on seeing its last observation, and its actions are dropped. Those steps count, since
    they carry its rewards back to the actions that earned them. In `version` 1, sitting out ends its episode.
    """

    def __init__(self, env: Any, masked: bool | None, with_state: bool, version: int) -> None:
        if hasattr(env, "agent_iter"):
            raise InputError(
                "This PettingZoo environment lets its agents take turns (AEC). Name its parallel_env, or "
                "wrap it in pettingzoo.utils.aec_to_parallel."
            )
        self.env, self.metadata, self.agents = env, getattr(env, "metadata", {}), list(env.possible_agents)
        if not self.agents:
            raise InputError("The PettingZoo environment has no possible_agents. List all that can appear.")
        self.own_rewards = tap_rewards(env)
        self._require_alike("observation", ObservationSpec.from_space)
        self.action_spec = self._require_alike("action", ActionSpec.from_space)
        own = env.observation_space(self.agents[0])
        self._with_state = with_state and "state" not in getattr(own, "spaces", {})
        both = {"own": own} | ({"state": _state_space(env)} if self._with_state else {})
        self._spec = ObservationSpec.from_space(spaces.Dict(both) if self._with_state else own)
        # Without the key "own", `act` takes an agent's observation as the environment gives it.
        parts = [replace(p, path=p.path[self._with_state and p.path[0] == "own" :]) for p in self._spec.parts]
        self.observation_spec = replace(self._spec, parts=tuple(parts))
        self._lets_agents_wait = version > 1
        self._wants_masks = masked
        self.masks: Masks | None = None
        self._awaits_a_mask: bool | None = None  # It is None until the first reset has shown what is offered.
        self.obs = np.zeros((len(self.agents), *self._spec.shape), self._spec.dtype)
        self.observation_space = spaces.Box(0, 255, (self.obs.nbytes,), np.uint8)
        width = len(self.action_spec.choices) + self.action_spec.numbers
        self.action_space = spaces.Box(-np.inf, np.inf, (len(self.agents), width), np.float64)

    def _require_alike(self, side: str, read: Callable[[Any], Any]) -> Any:
        first, space_of = self.agents[0], getattr(self.env, f"{side}_space")
        for agent in self.agents[1:]:
            if read(space_of(agent)) != read(space_of(first)):
                raise InputError(
                    f"One policy plays all agents, but {first} has the {side} space {space_of(first)} and "
                    f"{agent} has {space_of(agent)}. Pad them to one space, as SuperSuit's wrappers do."
                )
        return read(space_of(first))

    def reset(self, *, seed: int, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        obs, infos = self.env.reset(seed=seed, options=options)
        if not self.env.agents:
            raise InputError(
                "The PettingZoo environment has no agents after its reset. It needs one or more."
            )
        if self._awaits_a_mask is None:
            first = self.env.agents[0]
            spec = with_masks(self.action_spec, self._wants_masks, obs.get(first), infos.get(first), self.env)
            self.action_spec = spec
            self.masks = Masks(spec, len(self.agents)) if spec.masked else None
            self._awaits_a_mask = self._wants_masks is None and not spec.masked and bool(spec.choices)
        self._running = self._flags(self.env.agents)  # who is in an episode
        self._lingering = self._flags(())  # who has ended an episode, and is still listed
        self.obs = np.zeros_like(self.obs)
        self._look(obs, infos, self.env.agents, self._running)
        return self.obs.view(np.uint8).ravel(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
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
        # Some environments list agents that have ended, and flag them at every step. Others revive them.
        over = all(terminations.get(one) or truncations.get(one) for one in self.env.agents)
        staying = [] if over else self.env.agents
        present = self._flags(staying)
        real = self._running & ~(self._lingering & flagged)
        if self._lets_agents_wait:
            ended = real & (flagged | over)
            # An agent that is away at the end shares the fate of the others.
            timed_out = ended & ~terminated & (truncated | (truncated & real).any())
            self._lingering = present & flagged
        else:
            ended = real & (flagged | ~present)
            timed_out = real & truncated & ~terminated
        self._running = present | (real & ~ended)
        reward = np.array([np.asarray(rewards.get(one, 0)).item() for one in agents], np.float32) * real
        own = self.own_rewards.total(rewards) if self.own_rewards else rewards
        self.score = np.array([as_one_number(own.get(one, 0), 0) for one in agents], np.float32) * real
        self._look(obs, infos, staying, real)
        final = self.obs.copy()
        self.obs[~self._running] = 0
        turn = Turn(real, reward, ended, timed_out, final, [dict(infos.get(one) or {}) for one in agents])
        return self.obs.view(np.uint8).ravel(), float(reward.sum()), over, False, {"turn": turn}

    def _flags(self, names: Any) -> np.ndarray:
        return np.array([one in names for one in self.agents])

    def _look(self, obs: Any, infos: Any, present: list[Any], others: np.ndarray) -> None:
        """Note who is `present`. Encode their observations, and any that the flagged `others` were given."""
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
            # An absent agent's action is dropped. One without a legal action is waiting for its turn.
            if self.masks and not (self._present[at] and self.masks.legal[at].any()):
                self.masks.legal[at] = True

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


class TeamEnvs:
    """`num_envs` counts the rows. Outside its agent's episodes, a row is all zeros and not `real`."""

    on_resume = GymEnvs.on_resume

    def __init__(
        self,
        make: Callable[[], Any],
        count: int,
        seed: int,
        masked: bool | None,
        with_state: bool,
        version: int,
    ) -> None:
        self._teams: list[Team] = []
        self._envs = GymEnvs(partial(self._add_team, make, masked, with_state, version), count, seed, False)
        self.carryovers = self._envs.carryovers
        self.wrappers = self._envs.wrappers
        first = self._teams[0]
        self.agents, self.num_envs = list(map(str, first.agents)), count * len(first.agents)
        self.observation_spec, self.action_spec = first.observation_spec, first.action_spec
        self.description, self.frames_per_second = describe(first.env), self._envs.frames_per_second

    def _add_team(self, make: Callable[[], Any], masked: bool | None, with_state: bool, version: int) -> Team:
        env = make()
        if any(team.env is env for team in self._teams):
            raise InputError(
                "env_fn returned the same environment twice. It must make a new one at each call."
            )
        self._teams.append(Team(env, masked, with_state, version))
        return self._teams[-1]

    @property
    def unsaved(self) -> list[str]:
        return self._envs.unsaved

    @property
    def needs_no_replay(self) -> bool:
        return self._envs.needs_no_replay

    def observe(self) -> np.ndarray:
        return np.concatenate([team.obs for team in self._teams])

    def action_mask(self) -> np.ndarray:
        return np.concatenate([team.masks.legal for team in self._teams if team.masks])

    def step(self, action: np.ndarray) -> Step:
        whole = self._envs.step(action.reshape(len(self._teams), -1))
        self.over = whole.done  # by environment: whether its last agent has left, and it was reset
        turns = [whole.info_of(index)["turn"] for index in range(len(self._teams))]
        *columns, by_team = zip(*turns, strict=True)
        real, reward, ended, timed_out, obs = map(np.concatenate, columns)
        infos = [info for of_team in by_team for info in of_team]
        score = np.concatenate([team.score for team in self._teams])
        return Step(reward, ended & ~timed_out, timed_out, real, obs, infos.__getitem__, score)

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

    def load_state_dict(self, state: dict[str, Any], tick: Callable[[], None] = lambda: None) -> bool:
        return self._envs.load_state_dict(state, tick)

    def close(self) -> None:
        self._envs.close()


def _state_space(env: Any) -> Any:
    if (space := getattr(env, "state_space", None)) is not None:
        return space
    try:
        env.reset(seed=0)
        return spaces.Box(-np.inf, np.inf, np.shape(env.state()))
    except (NotImplementedError, AttributeError):
        raise InputError(
            "critic_obs=state needs the environment's state(), which it lacks. Add that, or leave state out."
        ) from None
