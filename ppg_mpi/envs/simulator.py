"""A batched simulator that speaks torch, as those of Isaac Lab, mjlab and ManiSkill do, as a VecEnv."""

import numbers
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ppg_mpi.envs import tensors
from ppg_mpi.envs.actions import ActionSpec
from ppg_mpi.envs.carryover import Carryover
from ppg_mpi.envs.observations import ObservationSpec
from ppg_mpi.envs.protocol import Step
from ppg_mpi.envs.spaces import as_array
from ppg_mpi.envs.vector import VectorEnvs, attribute, close, final_obs_in, unwrapped
from ppg_mpi.errors import InputError, SharedError
from ppg_mpi.state.kinds import SCALARS, kind_of, offers_state
from ppg_mpi.state.known import Unsavable
from ppg_mpi.state.values import decode, encode
from ppg_mpi.state.walk import attributes_of


class TorchEnvs(VectorEnvs):
    """Observations, actions, rewards and flags are tensors on `device`."""

    device: torch.device

    def __init__(self, env: Any, first: tuple[Any, Any], num_envs: int, seed: int, masked: bool) -> None:
        self.device = tensors.leaves(first[0])[0].device
        layers = (env, unwrapped(env))
        self._saves_itself = next(filter(offers_state, layers), None)
        super().__init__(env, first, num_envs, seed, masked)
        if self._saves_itself is not None or self.device.type != "cpu":  # A GPU repeats no bits.
            self._replay_steps = 0
        try:
            self.state_dict()
        except Unsavable as kind:
            raise InputError(
                f"The simulator's state_dict() holds a {kind}, which only a pickle could save. "
                "Keep its state in tensors, numbers, text, lists and dicts."
            ) from None

    @property
    def on_resume(self) -> str:
        if self._saves_itself is not None:
            return ""
        how = (
            super().on_resume if self._replay_steps else "starts new episodes, since a GPU cannot replay them"
        )
        return f"{how}. Those keep only the simulator's own numbers and tensors, as it has no state_dict()"

    @property
    def resets_within_a_step(self) -> bool:
        return self._mode == "SAME_STEP"

    def step(self, action: Any) -> Step:
        # Simulators draw from the global generator. This way a replay meets the same numbers.
        torch.default_generator.manual_seed(hash((self._seed, self._steps)) % 2**32)
        return super().step(action)

    def start_afresh(self, state: dict[str, Any] | None, seed: int) -> None:
        if state and self._saves_itself is not None:
            self._saves_itself.load_state_dict(decode(state["simulator"], device=self.device))
        super().start_afresh(state, seed)

    def state_dict(self) -> dict[str, Any]:
        if self._saves_itself is None:
            return super().state_dict()
        return {
            "simulator": encode(self._saves_itself.state_dict()),
            "attributes": self._carryover.save(),
            "lost": self.unsaved,
            "seed": self._seed,
            "steps": self._steps,
            "observations": self._observations.clone(),
            "resetting": np.flatnonzero(as_array(self._resetting)),
            "legal": self._legal.copy() if self._masked else None,
        }

    def load_state_dict(self, state: dict[str, Any], tick: Callable[[], None] = lambda: None) -> bool:
        if self._saves_itself is None or "simulator" not in state:
            return super().load_state_dict(state, tick)
        self._carryover.load(state["attributes"])
        self._saves_itself.load_state_dict(decode(state["simulator"], device=self.device))
        self._seed = state["seed"]
        self._steps = state["steps"]
        self._resetting = self._nobody()
        self._resetting[state["resetting"]] = True
        self._observations, self._legal = state["observations"].to(self.device), state["legal"]
        return True

    def _read_spaces(self, first_obs: Any) -> None:
        seen, taken = (attribute(self._env, f"single_{side}_space") for side in ("observation", "action"))
        if taken is None:
            raise InputError(
                f"The {type(self._env).__name__} from vec_env_fn does not say what its actions are. Give it "
                "a single_action_space, such as gymnasium.spaces.Box(-1, 1, (12,))."
            )
        if not isinstance(
            taken, spaces.Space
        ):  # mjlab has classes of its own, with little more than a shape.
            taken = spaces.Box(
                np.full(taken.shape, taken.low, np.float32), np.full(taken.shape, taken.high, np.float32)
            )
        self.observation_spec = ObservationSpec.from_space(
            seen if isinstance(seen, spaces.Space) else _space_of(first_obs)
        )
        self.action_spec = ActionSpec.from_space(taken)

    def _usual_mode(self) -> str:
        return "SameStep"

    def _make_carryover(self) -> Carryover:
        if self._saves_itself is None:
            # Further down lie a physics engine's buffers, which only the engine can restore.
            return Carryover(self._env, only=_is_simple, device=self.device)
        # Its wrappers may have a state too, such as the last frames or a delayed action.
        is_bare = self._saves_itself is (self._env.env if isinstance(self._env, FromRslRl) else self._env)
        return Carryover() if is_bare else Carryover(self._env, device=self.device)

    def _send(self, action: Any) -> Any:
        return self._env.step(tensors.decode(self.action_spec, torch.as_tensor(action, device=self.device)))

    def _encode(self, raw: Any) -> Tensor:
        return tensors.encode(self.observation_spec, raw, self.num_envs, self.device)

    def _as(self, values: Any, dtype: str) -> Tensor:
        tensors.require_on(self.device, values)
        return values.detach().to(getattr(torch, dtype), copy=True)

    def _nobody(self) -> Tensor:
        return torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)

    def _final_obs(self, info: Any, ended: Tensor, before: Tensor) -> Tensor:
        return self._encode(final_obs_in(info))

    def _episode_log(self, info: Any, ended: Tensor) -> dict[str, Any]:
        """Under "log" are means over the episodes that have just ended; under "episode" those, or batches.

        Asking whether any has ended would wait for the device, so data/episodes.py drops the other steps.
        """
        if not isinstance(info, Mapping):
            return {}
        info = info.get("final_info") or info
        means: dict[str, Any] = {}
        for key in ("log", "episode"):
            for name, value in info[key].items() if isinstance(info.get(key), Mapping) else ():
                if isinstance(value, Tensor) and value.numel():
                    wide = value.detach().double()
                    if key == "episode" and value.shape == (self.num_envs,):
                        means[name] = wide.where(ended, 0).sum() / ended.sum()
                    else:
                        means[name] = wide.mean()
                elif isinstance(value, numbers.Real):
                    means[name] = value
        return {
            name: mean for name, mean in means.items() if str(name).isprintable() and str(name)[:1] != "_"
        }


class FromRslRl:
    """Gymnasium's methods for an environment that was written, or wrapped, for rsl_rl."""

    _has_extra_groups = False

    def __init__(self, env: Any) -> None:
        self.env, self.unwrapped, self.num_envs = env, unwrapped(env), env.num_envs
        self.single_observation_space = None  # Its groups need not be those of the space inside.
        self.single_action_space = spaces.Box(-np.inf, np.inf, (env.num_actions,))

    def reset(self, seed: int) -> tuple[Any, Any]:
        if callable(getattr(self.env, "seed", None)):
            self.env.seed(seed)
        if hasattr(self.env, "reset"):
            self.env.reset()
        first = self.env.get_observations()
        return self._groups(*first) if isinstance(first, tuple) else first, {}

    def _groups(self, obs: Any, extras: Any) -> Any:
        """Before version 3, rsl_rl gives the policy's group alone, and the others among the extras."""
        self._has_extra_groups = True
        return {**extras.get("observations", {}), "policy": obs}

    def step(self, action: Tensor) -> tuple[Any, ...]:
        if len(results := self.env.step(action)) != 4:
            raise SharedError(
                f"The simulator's step returned {len(results)} results. As for rsl_rl, it must return "
                "(observations, rewards, dones, extras), with any privileged ones as a group of the first."
            )
        obs, reward, done, extras = results
        obs = self._groups(obs, extras) if self._has_extra_groups else obs
        timed_out = done.bool() & (extras["time_outs"].bool() if "time_outs" in extras else False)
        return obs, reward, done.bool() & ~timed_out, timed_out, extras

    def render(self) -> Any:
        return self.unwrapped.render()

    def close(self) -> None:
        close(self.env)


def _space_of(batch: Any) -> spaces.Space[Any]:
    if isinstance(batch, Mapping):
        return spaces.Dict({name: _space_of(group) for name, group in batch.items()})
    if isinstance(batch, tuple):
        return spaces.Tuple(map(_space_of, batch))
    shape = tuple(np.shape(batch)[1:])
    is_bytes = getattr(batch, "dtype", None) == torch.uint8
    return spaces.Box(0, 255, shape, np.uint8) if is_bytes else spaces.Box(-np.inf, np.inf, shape)


def _is_simple(value: Any, levels: int = 3) -> bool:
    """Whether it is data, a torch module, or a few levels of containers and objects that hold only those."""
    kind = kind_of(type(value))
    if type(value) in SCALARS or isinstance(value, torch.nn.Module) or offers_state(value):
        return True
    if kind not in ("object", "tuple"):
        return kind in ("immutable", "enum", "array", "tensor", "generator", "iterator", "frozenset")
    members = list(attributes_of(value).values())
    if isinstance(value, dict | list | tuple | set | deque):
        members += value.values() if isinstance(value, dict) else value
    return levels > 0 and all(_is_simple(member, levels - 1) for member in members)
