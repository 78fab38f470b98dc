"""`env_processes`: each Gymnasium environment in its own process, so that slow ones step in parallel.

Each process holds a `GymEnvs` of one environment, which saves and replays that environment as usual. No two
environments share a process, so no result depends on the number of cores.
"""

import pickle
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ppg_mpi.data.randomness import Purpose, seed_globals
from ppg_mpi.envs import ActionSpec, ObservationSpec, Step, VecEnv
from ppg_mpi.envs.gym import GymEnvs, first_seeds
from ppg_mpi.envs.protocol import EpisodeOptions
from ppg_mpi.envs.wrapper_state import WrapperState
from ppg_mpi.errors import InputError
from ppg_mpi.parallel.child import Ask, Child

NOT_GYMNASIUM = (
    "env_processes is for single Gymnasium environments, and this task makes a batch of its own or has "
    "several agents. Set env_processes=false."
)
HEARTBEAT_SECONDS = 0.5
DESCRIBED_ATTRIBUTES = ("observation_spec", "action_spec", "frames_per_second", "on_resume", "description")


class ProcessEnvs:
    """A batch of environments, each of which runs in a child process.

    Args:
        make: Takes a seed and returns a batch of one environment. It is called in each child.
        count: The number of environments.
        seed: The seed from which each environment's seed is derived.
        heartbeat: Sends this rank's heartbeat, so that slow work does not count as a timeout.
    """

    observation_spec: ObservationSpec
    action_spec: ActionSpec
    frames_per_second: float
    on_resume: str

    def __init__(
        self, make: Callable[[int], VecEnv], count: int, seed: int, heartbeat: Callable[[], None]
    ) -> None:
        self.num_envs = count
        self.unsaved: list[str] = []
        self.not_restored: list[str] = []
        self.wrappers = SimpleNamespace(state=partial(self._call_first, "wrapper_state"))
        self._children: list[Child] = []
        try:
            # Environment processes start one at a time, since a simulator may claim a
            # port or a file as it starts.
            for own_seed in first_seeds(seed, count):
                self._children.append(child := Child(partial(_OneEnvironment, make, own_seed)))
                child.answers["heartbeat"] = heartbeat
                child.receive()
                heartbeat()
            first, *others = self._call("describe")
            if any(other[name] != first[name] for other in others for name in DESCRIBED_ATTRIBUTES[:2]):
                raise InputError(
                    "env_fn returned environments with different spaces. Give them all the same spaces."
                )
        except BaseException:
            self.close()
            raise
        vars(self).update(first)

    def observe(self) -> np.ndarray:
        return self._observations

    def action_mask(self) -> np.ndarray:
        return np.concatenate(self._masks)

    def step(self, action: np.ndarray) -> Step:
        steps, infos = zip(*self._call("step", np.split(action, self.num_envs)), strict=True)
        joined: Any = [np.concatenate(column) for column in list(zip(*steps, strict=True))[:4]]
        final_obs = score = None
        if any(step.final_obs is not None for step in steps):
            final_obs = self._observations.copy()
            for index, step in enumerate(steps):
                if step.final_obs is not None:
                    final_obs[index] = step.final_obs[0]
        if any(step.score is not None for step in steps):
            score = np.concatenate([step.reward if step.score is None else step.score for step in steps])
        return Step(*joined)._replace(final_obs=final_obs, info_of=infos.__getitem__, score=score)

    def render(self) -> np.ndarray:
        return self._call_first("render")

    def choose_episodes(self, options: EpisodeOptions) -> None:
        for child in self._children:
            child.answers["options"] = options
        self._call("choose_episodes")

    def adopt_wrappers(self, state: WrapperState, frozen: bool) -> list[str]:
        return self._call("adopt_wrappers", [state] * self.num_envs, [frozen] * self.num_envs)[0]

    def start_afresh(self, state: dict[str, Any] | None, seed: int) -> None:
        self._call(
            "start_afresh",
            state["each"] if state else [None] * self.num_envs,
            first_seeds(seed, self.num_envs),
        )

    def state_dict(self) -> dict[str, Any]:
        each = self._call("state_dict")
        self.unsaved = _union(own["unsaved"] for own in each)
        return {"each": each, "unsaved": self.unsaved, "lost": _union(own["lost"] for own in each)}

    def load_state_dict(self, state: dict[str, Any], heartbeat: Callable[[], None] = lambda: None) -> bool:
        exact, not_restored = zip(*self._call("load_state_dict", state["each"]), strict=True)
        self.not_restored = _union(not_restored)
        # If any environment was not restored exactly, the caller discards every running episode, so
        # the others restart too.
        if not all(exact):
            self._call("restart", exact)
        return all(exact)

    def close(self) -> None:
        for child in self._children:
            child.close()

    def _call(self, method: str, *columns: Iterable[Any]) -> list[Any]:
        """Call a method in all children at once. Each of `columns` has one argument for each child."""
        for child, *arguments in zip(self._children, *columns, strict=True):
            child.send("call", method, *arguments)
        # The environment processes' replies are read in a fixed order, so that an extension is asked for
        # episode options in the same order in every run.
        results, observations, masks = zip(*(child.receive() for child in self._children), strict=True)
        self._observations = np.concatenate(observations)
        self._masks = masks
        return list(results)

    def _call_first(self, method: str) -> Any:
        self._children[0].send(method)
        return self._children[0].receive()


class _OneEnvironment:
    """The object in a child process, which holds the environment and answers the parent's calls."""

    def __init__(self, make: Callable[[int], VecEnv], seed: int, ask: Ask) -> None:
        # torch gets one thread, because a forked process lacks its parent's OpenMP threads
        # and would wait for ever.
        torch.set_num_threads(1)
        self._seed = seed
        self._steps = 0
        self._ask = ask
        self._next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS
        seed_globals(seed, Purpose.MAKING_ENVIRONMENTS)
        envs = make(seed)
        if not isinstance(envs, GymEnvs):
            envs.close()
            raise InputError(NOT_GYMNASIUM)
        self._envs = envs
        self.adopt_wrappers = envs.adopt_wrappers
        self.render = envs.render
        self.close = envs.close

    def call(self, method: str, *arguments: Any) -> tuple[Any, np.ndarray, np.ndarray | None]:
        """Call a method of this object. Return its result, the new observation and the new action mask."""
        envs = self._envs
        result = getattr(self, method)(*arguments)
        return result, envs.observe(), envs.action_mask() if envs.action_spec.masked else None

    def describe(self) -> dict[str, Any]:
        return {name: getattr(self._envs, name) for name in DESCRIBED_ATTRIBUTES}

    def step(self, action: np.ndarray) -> tuple[Step, dict[str, Any]]:
        seed_globals(self._seed, Purpose.COLLECTING, self._steps)
        self._steps += 1
        step = self._envs.step(action)
        return Step(*step[:5], score=step.score, log={}, channels={}), _sendable(step.info_of(0))

    def wrapper_state(self) -> WrapperState | None:
        return self._envs.wrappers.state()

    def choose_episodes(self) -> None:
        self._envs.choose_episodes(partial(self._ask, "options"))

    def start_afresh(self, state: dict[str, Any] | None, seed: int) -> None:
        self._seed = seed
        self._steps = 0
        seed_globals(seed, Purpose.MAKING_ENVIRONMENTS)
        self._envs.start_afresh(state, seed)

    def state_dict(self) -> dict[str, Any]:
        return self._envs.state_dict() | {"process": [self._seed, self._steps]}

    def load_state_dict(self, state: dict[str, Any]) -> tuple[bool, list[str]]:
        self._seed, self._steps = state["process"]
        seed_globals(self._seed, Purpose.MAKING_ENVIRONMENTS, self._steps)
        exact = self._envs.load_state_dict(state, self._heartbeat)
        return exact, _union(carryover.not_restored for carryover in self._envs.carryovers)

    def _heartbeat(self) -> None:
        """Ask the parent for a heartbeat, but seldom, since that blocks while it listens to another child."""
        if time.monotonic() > self._next_heartbeat:
            self._ask("heartbeat")
            self._next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS

    def restart(self, is_needed: bool) -> None:
        if is_needed:
            self._envs.load_state_dict({})


def _union(lists: Iterable[Iterable[str]]) -> list[str]:
    return sorted(set().union(*lists))


def _sendable(info: Mapping[str, Any]) -> dict[str, Any]:
    """Return the info with each entry that cannot be pickled replaced by the name of its type.

    Nothing is lost, because the trainer reads only numbers from an info.
    """
    sent = {}
    for name, value in info.items():
        sent[name] = f"a {type(value).__name__}"
        with suppress(Exception):
            sent[name] = pickle.loads(pickle.dumps(value))
    return sent
