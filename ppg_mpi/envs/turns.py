"""PettingZoo's turn-based (AEC) environments as a VecEnv, with a row for each game."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from ppg_mpi.envs.actions import ActionSpec
from ppg_mpi.envs.gym import picture_of
from ppg_mpi.envs.masks import Masks, refuse_a_late_mask, with_masks
from ppg_mpi.envs.observations import ObservationSpec
from ppg_mpi.envs.protocol import Step
from ppg_mpi.envs.teams import PettingZooEnvs, agents_of, common_spec
from ppg_mpi.errors import InputError, SharedError

# The widest observation that counts as a game board and not as an image: the 19 points of a Go board.
WIDEST_BOARD = 19


class Move(NamedTuple):
    """The outcome of one move. Each array has an entry for each seat."""

    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    info: Mapping[str, Any]  # The environment's info dict for the player who just moved.


class Table:
    """Presents an AEC environment as a Gymnasium one, so that GymEnvs can seed, save and replay it.

    The observation is the bytes of the next player's encoded observation, and `info["move"]` is a Move.
    """

    def __init__(self, env: Any, masked: bool | None, render: bool) -> None:
        self.env = env
        self.metadata = getattr(env, "metadata", {})
        self.agents = agents_of(env)
        self.observation_spec = _with_flat_boards(common_spec(env, "observation", ObservationSpec.from_space))
        self.action_spec = common_spec(env, "action", ActionSpec.from_space)
        self.observation_space = spaces.Box(0, 255, (self.observation_spec.bytes,), np.uint8)
        width = len(self.action_spec.choices) + self.action_spec.numbers
        self.action_space = spaces.Box(-np.inf, np.inf, (width,), np.float64)
        self.masks: Masks | None = None
        self._wants_masks = masked
        # Whether it is an error for a step to give an action mask, since the first reset gave none. It is
        # None before that reset.
        self._awaits_a_mask: bool | None = None
        self._renders = render
        # For rendering: a picture of the final position, if the last move ended the game.
        self._last_position: np.ndarray | None = None

    def reset(self, *, seed: int, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        """Start a new game, and return the first player's observation as bytes, with an empty info."""
        self.env.reset(seed=seed, options=options)
        if self._step_finished_agents():
            raise InputError(
                "The PettingZoo environment has no agent to move after its reset. Make its reset leave at "
                "least one agent in play."
            )
        self._read_observations()
        return self.obs.view(np.uint8).ravel(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Make the current player's move. The returned reward is the sum over all players."""
        env = self.env
        spec = self.action_spec
        mover = env.agent_selection
        env.step(int(spec.decode(action[0]).item()) if spec.kind == "discrete" else spec.decode(action))
        # Read rewards, terminations and truncations now, because PettingZoo clears them as finished agents
        # are stepped.
        reward = np.array([np.asarray(env.rewards.get(one, 0)).item() for one in self.agents], np.float32)
        terminated = np.array([bool(env.terminations.get(one)) for one in self.agents])
        truncated = np.array([bool(env.truncations.get(one)) for one in self.agents]) & ~terminated
        info = dict(env.infos.get(mover) or {})
        over = self._step_finished_agents()
        self._last_position = picture_of(env) if over and self._renders else None
        if over:
            # At the game's end, every agent that was not truncated counts as terminated, even one that left
            # unflagged.
            terminated = ~truncated
        else:
            self._read_observations()
        move = Move(reward, terminated, truncated, info)
        return self.obs.view(np.uint8).ravel(), float(reward.sum()), over, False, {"move": move}

    def _step_finished_agents(self) -> bool:
        """Step each finished agent with the action None, as PettingZoo requires.

        Return whether the game is over.
        """
        env = self.env

        def is_out(agent: Any) -> bool:
            return bool(env.terminations.get(agent) or env.truncations.get(agent))

        for _ in range(len(self.agents) + 1):
            if all(map(is_out, env.agents)):
                return True
            if not is_out(env.agent_selection):
                return False
            env.step(None)
        raise SharedError(
            f"The PettingZoo environment keeps giving the turn to {env.agent_selection}, whose episode has "
            "ended. Its step must remove such an agent, with _was_dead_step."
        )

    def _read_observations(self) -> None:
        """Read the seat, observation and action mask of the player whose turn it is."""
        env = self.env
        agent = env.agent_selection
        if agent not in self.agents:
            raise SharedError(
                f"The PettingZoo environment has the agent {agent}, which it does not declare. Add it to "
                "possible_agents."
            )
        self.seat = self.agents.index(agent)
        raw = env.observe(agent)
        info = env.infos.get(agent)
        if self._awaits_a_mask is None:
            spec = self.action_spec = with_masks(self.action_spec, self._wants_masks, raw, info, env)
            self.masks = Masks(spec, 1) if spec.masked else None
            self._awaits_a_mask = self._wants_masks is None and not spec.masked and bool(spec.choices)
        if self.masks:
            self.masks.read(0, raw, info, env)
        elif self._awaits_a_mask:
            refuse_a_late_mask(info)
        self.obs = self.observation_spec.encode(raw).copy()

    def render(self) -> Any:
        return self.env.render() if self._last_position is None else self._last_position

    def close(self) -> None:
        self.env.close()


class TurnEnvs(PettingZooEnvs):
    """A batch of turn-based PettingZoo games.

    A step is one move in each game, by the player whose turn it is.
    """

    def __init__(
        self, make: Callable[[], Any], count: int, seed: int, masked: bool | None, render: bool
    ) -> None:
        super().__init__(make, partial(Table, masked=masked, render=render), count, seed)
        self.num_envs = count
        self.seats = list(map(str, self._games[0].agents))

    def observe(self) -> np.ndarray:
        return np.stack([table.obs for table in self._games])

    def seats_to_move(self) -> np.ndarray:
        """Return the index of the player whose turn it is in each game, as (N,)."""
        return np.array([table.seat for table in self._games])

    def step(self, action: np.ndarray) -> Step:
        games = np.arange(self.num_envs)
        movers = self.seats_to_move()
        whole = self._envs.step(action.reshape(self.num_envs, -1))
        *columns, infos = zip(*(whole.info_of(index)["move"] for index in games), strict=True)
        reward, terminated, truncated = map(np.stack, columns)
        timed_out = whole.terminated & truncated.any(1)
        return Step(
            reward[games, movers],
            whole.terminated & ~timed_out,
            timed_out,
            whole.real,
            info_of=infos.__getitem__,
            seat_reward=reward,
            seat_terminated=terminated,
            seat_truncated=truncated,
        )


def _with_flat_boards(spec: ObservationSpec) -> ObservationSpec:
    """Treat small images as flat vectors.

    They are game boards, whose squares an image encoder's pooling would blur.
    """
    images = [spec] if spec.kind == "image" else [part.image for part in spec.parts if part.image]
    if not images or any(max(image.shape[:2]) > WIDEST_BOARD for image in images):
        return spec
    parts = tuple(replace(part, image=None) for part in spec.parts)
    return ObservationSpec("vector", (sum(part.size for part in parts),), "float32", parts)
