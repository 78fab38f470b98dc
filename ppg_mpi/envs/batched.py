"""Calls a user's `vec_env_fn`, and wraps the result in the right kind of VecEnv."""

import copy
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ppg_mpi.envs.adapters import FromRslRl, adapter_for
from ppg_mpi.envs.adapters.base import attribute, close, unwrapped
from ppg_mpi.envs.gym_ids import require_callable_with
from ppg_mpi.envs.protocol import VecEnv
from ppg_mpi.envs.vector import VectorEnvs
from ppg_mpi.errors import InputError


def make_batched(
    function: Callable[..., Any],
    options: Mapping[str, Any],
    num_envs: int,
    seed: int,
    *,
    masked: bool | None,
    version: int,
    render: bool,
    device: str,
) -> VecEnv:
    """Call `function(num_envs, seed, **options)`, and wrap the vector environment that it returns.

    The function also gets `device`, and `render_mode` when rendering, if it has parameters of those names.
    `masked` is the setting `action_mask`, and `version` is `env_version`.
    """
    offered = {"device": device}
    if render:
        offered["render_mode"] = "rgb_array"
    keywords = {}
    with suppress(TypeError, ValueError):  # `inspect.signature` may raise for a function written in C.
        parameters = inspect.signature(function).parameters
        # Keywords that the user has already bound with functools.partial must not be overridden.
        bound = getattr(function, "keywords", {})
        keywords = {name: value for name, value in offered.items() if name in parameters.keys() - bound}
    keywords |= options
    require_callable_with("vec_env_fn", function, keywords, num_envs, seed)
    env = function(num_envs, seed, **copy.deepcopy(keywords))
    try:
        if render and "render_mode" not in keywords:
            for one in getattr(unwrapped(env), "envs", [env]):
                # Setting render_mode after construction works, since most environments read it only when they
                # draw.
                unwrapped(one).render_mode = "rgb_array"
        return _adapted(env, num_envs, seed, masked, version)
    except BaseException:
        close(env)  # An environment left open may have threads that keep the process alive.
        raise


def _adapted(env: Any, num_envs: int, seed: int, masked: bool | None, version: int) -> VecEnv:
    from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

    _check(env, num_envs)
    adapter = adapter_for(env, version)
    first = adapter.start(seed)
    leaf = first[0]
    while isinstance(leaf, Mapping | tuple) and len(leaf):
        leaf = next(iter(leaf.values())) if isinstance(leaf, Mapping) else leaf[0]
    # Gymnasium's own vector classes take actions only as arrays, even if a wrapper turns their observations
    # into tensors.
    if not hasattr(leaf, "detach") or isinstance(unwrapped(env), SyncVectorEnv | AsyncVectorEnv):
        return VectorEnvs(adapter, first, seed, masked)
    # A late import, so that tasks whose observations are not tensors do not need torch.
    from ppg_mpi.envs.simulator import TorchEnvs

    return TorchEnvs(adapter, first, seed, masked)


def _check(env: Any, num_envs: int) -> None:
    # PufferLib stores the number of environments in a batch as `num_agents`, not `num_envs`.
    size = attribute(env, "num_envs") or attribute(env, "num_agents")
    if attribute(env, "possible_agents") is not None and attribute(env, "num_envs") and attribute(env, "cfg"):
        raise InputError(
            "vec_env_fn returned a simulator of several agents. Combine them into one agent with Isaac Lab's "
            "multi_agent_to_single_agent."
        )
    if hasattr(env, "possible_agents"):
        raise InputError(
            "vec_env_fn returned a PettingZoo environment. Give its function as env_name or env_fn."
        )
    if size is None or not hasattr(env, "step") or not (hasattr(env, "reset") or FromRslRl.suits(env)):
        raise InputError(
            f"vec_env_fn must return a Gymnasium vector environment of {num_envs}, or a simulator with "
            f"num_envs, reset and step, not {env!r:.80}. Change what it returns."
        )
    if size != num_envs:
        raise InputError(
            f"vec_env_fn was asked for {num_envs} environments, and made {size}. Make it use its first "
            "argument as the number of environments, because evaluation and training ask for different "
            "numbers."
        )
