"""A batched simulator that works with torch tensors, such as Isaac Lab, mjlab or ManiSkill, as a VecEnv."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ppg_mpi.envs import tensors
from ppg_mpi.envs.actions import ActionSpec
from ppg_mpi.envs.adapters.base import Adapter, unwrapped
from ppg_mpi.envs.carryover import Carryover
from ppg_mpi.envs.observations import ObservationSpec
from ppg_mpi.envs.protocol import Step
from ppg_mpi.envs.spaces import as_array
from ppg_mpi.envs.vector import VectorEnvs, final_obs_in
from ppg_mpi.errors import InputError
from ppg_mpi.state.kinds import SCALARS, kind_of, offers_state
from ppg_mpi.state.known import Unsavable
from ppg_mpi.state.values import decode, encode
from ppg_mpi.state.walk import attributes_of


class TorchEnvs(VectorEnvs):
    """A VectorEnvs whose observations, actions, rewards and flags are tensors on `device`."""

    device: torch.device

    def __init__(self, adapter: Adapter, first: tuple[Any, Any], seed: int, masked: bool | None) -> None:
        self.device = tensors.leaves(first[0])[0].device
        layers = (adapter.env, unwrapped(adapter.env))
        self._saves_itself = next(filter(offers_state, layers), None)
        super().__init__(adapter, first, seed, masked)
        # Keep no actions for replay on resume if the simulator saves its own state, or runs on a GPU, where
        # it is not bit-reproducible.
        if self._saves_itself is not None or self.device.type != "cpu":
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
        return (
            f"{how}. New episodes keep only the simulator's own numbers and tensors, as it has no "
            "state_dict()"
        )

    @property
    def resets_within_a_step(self) -> bool:
        """Whether the simulator resets an environment inside the step that ends its episode."""
        return self._mode == "SAME_STEP"

    def step(self, action: Any) -> Step:
        # Simulators draw from torch's global generator, so seed it at each step: a replay on resume then gets
        # the same random numbers.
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

    def load_state_dict(self, state: dict[str, Any], heartbeat: Callable[[], None] = lambda: None) -> bool:
        if self._saves_itself is None or "simulator" not in state:
            return super().load_state_dict(state, heartbeat)
        self._carryover.load(state["attributes"])
        self._saves_itself.load_state_dict(decode(state["simulator"], device=self.device))
        self._seed = state["seed"]
        self._steps = state["steps"]
        self._resetting = self._all_false()
        self._resetting[state["resetting"]] = True
        self._observations = state["observations"].to(self.device)
        self._legal = state["legal"]
        return True

    def _read_spaces(self, first_obs: Any) -> None:
        seen = self._adapter.observation_space()
        taken = self._adapter.action_space()
        if taken is None:
            raise InputError(
                f"The {type(self._env).__name__} from vec_env_fn does not say what its actions are. Give it "
                "a single_action_space, such as gymnasium.spaces.Box(-1, 1, (12,))."
            )
        self.observation_spec = ObservationSpec.from_space(
            seen if isinstance(seen, spaces.Space) else _space_of(first_obs)
        )
        self.action_spec = ActionSpec.from_space(taken)
        if self._adapter.takes_choices_as_a_column():
            self.action_spec = _as_columns(self.action_spec)
        if self.action_spec.kind == "box":
            self.action_spec = replace(self.action_spec, of_simulator=True)
        if self._adapter.only_clips_actions:
            self.action_spec = replace(self.action_spec, spread=1)

    def _usual_mode(self) -> str:
        return "SameStep"

    def _make_carryover(self) -> Carryover:
        if self._saves_itself is None:
            # Save only the simulator's simple attributes. More deeply nested objects hold the physics
            # engine's buffers, which only the engine can restore.
            return Carryover(self._env, only=_is_simple, device=self.device)
        # The simulator has its own `state_dict`, but its wrappers may have state to save too, such as recent
        # frames or a delayed action.
        is_bare = self._saves_itself is self._adapter.env
        return Carryover() if is_bare else Carryover(self._env, device=self.device)

    def _send(self, action: Any) -> Any:
        return self._adapter.step(
            tensors.decode(self.action_spec, torch.as_tensor(action, device=self.device))
        )

    def _encode(self, raw: Any) -> Tensor:
        return tensors.encode(self.observation_spec, raw, self.num_envs, self.device)

    def _as(self, values: Any, dtype: str) -> Tensor:
        tensors.require_on(self.device, values)
        return values.detach().to(getattr(torch, dtype), copy=True)

    def _all_false(self) -> Tensor:
        return torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)

    def _final_obs(self, info: Any, ended: Tensor, before: Tensor) -> Tensor:
        return self._encode(final_obs_in(info))


def _as_columns(spec: ActionSpec) -> ActionSpec:
    """Return the spec with the shape (1,) for each Discrete, so that a batch of its actions is a column."""
    shape = (1,) if spec.kind == "discrete" else spec.shape
    return replace(spec, shape=shape, parts=tuple(map(_as_columns, spec.parts)))


def _space_of(batch: Any) -> spaces.Space[Any]:
    """Infer one environment's observation space from a batch of observations."""
    if isinstance(batch, Mapping):
        return spaces.Dict({name: _space_of(group) for name, group in batch.items()})
    if isinstance(batch, tuple):
        return spaces.Tuple(map(_space_of, batch))
    shape = tuple(np.shape(batch)[1:])
    is_bytes = getattr(batch, "dtype", None) == torch.uint8
    return spaces.Box(0, 255, shape, np.uint8) if is_bytes else spaces.Box(-np.inf, np.inf, shape)


def _is_simple(value: Any, levels: int = 3) -> bool:
    """Whether `value` is data, a torch module, or a nest of those that is at most `levels` deep."""
    kind = kind_of(type(value))
    if type(value) in SCALARS or isinstance(value, torch.nn.Module) or offers_state(value):
        return True
    if kind not in ("object", "tuple"):
        return kind in ("immutable", "enum", "array", "tensor", "generator", "iterator", "frozenset")
    members = list(attributes_of(value).values())
    if isinstance(value, dict | list | tuple | set | deque):
        members += value.values() if isinstance(value, dict) else value
    return levels > 0 and all(_is_simple(member, levels - 1) for member in members)
