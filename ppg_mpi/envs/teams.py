"""PettingZoo's parallel environments as a VecEnv, with a row for each possible agent of each."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from ppg_mpi.envs.actions import ActionSpec
from ppg_mpi.envs.gym import GymEnvs, describe
from ppg_mpi.envs.masks import Masks
from ppg_mpi.envs.observations import ObservationSpec
from ppg_mpi.envs.own_rewards import as_one_number, tap_rewards
from ppg_mpi.envs.protocol import EpisodeOptions, Step
from ppg_mpi.envs.wrapper_state import WrapperState
from ppg_mpi.errors import InputError, SharedError


class Turn(NamedTuple):
    """One environment's step, with an entry for each possible agent."""

    acted: np.ndarray
    reward: np.ndarray
    ended: np.ndarray
    timed_out: np.ndarray
    obs: np.ndarray  # encoded, and from before any reset
    infos: list[Mapping[str, Any]]


class Team:
    """A ParallelEnv in the shape of one Gymnasium environment, so that GymEnvs can seed, save and replay it.

    Its observation is the bytes of all agents' encoded ones. Its info has the Turn.
    """

    def __init__(self, env: Any, masked: bool, with_state: bool) -> None:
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
        self.masks = Masks(self.action_spec, len(self.agents)) if masked else None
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
        self._look(obs, infos, self.env.agents, self.env.agents)
        return self.obs.view(np.uint8).ravel(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        acted, agents = self._present, self.agents
        chosen = action[:, 0] if self.action_spec.kind == "discrete" else action
        actions = {agents[at]: self.action_spec.decode(chosen[at]) for at in np.flatnonzero(acted)}
        if self.action_spec.kind == "discrete":
            actions = {agent: int(choice) for agent, choice in actions.items()}
        if self.own_rewards:
            self.own_rewards.clear()
        obs, rewards, terminations, truncations, infos = self.env.step(actions)
        own = self.own_rewards.total(rewards) if self.own_rewards else rewards
        self.score = np.array([as_one_number(own.get(one, 0), 0) for one in agents], np.float32) * acted
        reward = np.array([np.asarray(rewards.get(one, 0)).item() for one in agents], np.float32) * acted
        terminated, truncated = (
            np.array([bool(flags.get(one)) for one in agents]) for flags in (terminations, truncations)
        )
        # Some environments leave the last agents in their list.
        over = all(terminations.get(one) or truncations.get(one) for one in self.env.agents)
        timed_out, before = acted & truncated & ~terminated, self.obs
        finished = acted & (terminated | truncated)
        leaving = [one for one, ends in zip(agents, finished, strict=True) if ends and one in obs]
        staying = [] if over else self.env.agents
        shown = self._look(obs, infos, staying, list(dict.fromkeys([*staying, *leaving])))
        final = self.obs.copy()
        final[~shown], self.obs[~self._present] = before[~shown], 0
        ended = acted & (terminated | truncated | ~self._present)
        turn = Turn(acted, reward, ended, timed_out, final, [dict(infos.get(one) or {}) for one in agents])
        return self.obs.view(np.uint8).ravel(), float(reward.sum()), over, False, {"turn": turn}

    def _look(self, obs: Any, infos: Any, present: list[Any], wanted: list[Any]) -> np.ndarray:
        """Note who is `present`, and encode the observations of the `wanted`. Returns those as flags."""
        if strange := [one for one in wanted if one not in self.agents or one not in obs]:
            raise SharedError(
                f"The PettingZoo environment has the agent {strange[0]}, but not in its possible_agents or "
                "not among its observations. It must be in both."
            )
        self._present = np.array([one in present for one in self.agents])
        self.obs = np.zeros_like(self.obs)
        state = self.env.state() if self._with_state and wanted else None
        for at, agent in enumerate(self.agents):
            if agent in wanted:
                self.obs[at] = self._spec.encode(
                    {"own": obs[agent], "state": state} if self._with_state else obs[agent]
                )
            if self.masks and agent in present:
                self.masks.read(at, obs[agent], infos.get(agent), self.env)
            elif self.masks:
                self.masks.legal[at] = True  # Its action is ignored.
        return np.array([one in wanted for one in self.agents])

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


class TeamEnvs:
    """`num_envs` counts the rows. That of an absent agent is all zeros, and its steps are not `real`."""

    on_resume = GymEnvs.on_resume

    def __init__(
        self, make: Callable[[], Any], count: int, seed: int, masked: bool, with_state: bool
    ) -> None:
        self._teams: list[Team] = []
        self._envs = GymEnvs(partial(self._add_team, make, masked, with_state), count, seed)
        self.carryovers = self._envs.carryovers
        self.wrappers = self._envs.wrappers
        first = self._teams[0]
        self.agents, self.num_envs = list(map(str, first.agents)), count * len(first.agents)
        self.observation_spec, self.action_spec = first.observation_spec, first.action_spec
        self.description, self.frames_per_second = describe(first.env), self._envs.frames_per_second

    def _add_team(self, make: Callable[[], Any], masked: bool, with_state: bool) -> Team:
        env = make()
        if any(team.env is env for team in self._teams):
            raise InputError(
                "env_fn returned the same environment twice. It must make a new one at each call."
            )
        self._teams.append(Team(env, masked, with_state))
        return self._teams[-1]

    @property
    def unsaved(self) -> list[str]:
        return self._envs.unsaved

    def observe(self) -> np.ndarray:
        return np.concatenate([team.obs for team in self._teams])

    def action_mask(self) -> np.ndarray:
        return np.concatenate([team.masks.legal for team in self._teams if team.masks])

    def step(self, action: np.ndarray) -> Step:
        whole = self._envs.step(action.reshape(len(self._teams), -1))
        self.over = whole.done  # by environment: whether its last agent has left, and it was reset
        turns = [whole.info_of(index)["turn"] for index in range(len(self._teams))]
        *columns, by_team = zip(*turns, strict=True)
        acted, reward, ended, timed_out, obs = map(np.concatenate, columns)
        infos = [info for of_team in by_team for info in of_team]
        score = np.concatenate([team.score for team in self._teams])
        return Step(reward, ended & ~timed_out, timed_out, acted, obs, infos.__getitem__, score)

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
