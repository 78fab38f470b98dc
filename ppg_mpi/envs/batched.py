"""From a user's `vec_env_fn` to the VecEnv that suits what it returns."""

import copy
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ppg_mpi.envs.gym import takes_a_seed
from ppg_mpi.envs.gym_ids import require_callable_with
from ppg_mpi.envs.protocol import VecEnv
from ppg_mpi.envs.vector import VectorEnvs, attribute, close, unwrapped
from ppg_mpi.errors import InputError


def make_batched(
    function: Callable[..., Any],
    options: Mapping[str, Any],
    num_envs: int,
    seed: int,
    *,
    masked: bool,
    render: bool,
    device: str,
) -> VecEnv:
    """The function gets `device` and `render_mode` if it has parameters of those names."""
    offered, keywords = {"device": device} | ({"render_mode": "rgb_array"} if render else {}), {}
    with suppress(TypeError, ValueError):  # Native code need not have a signature.
        parameters = inspect.signature(function).parameters
        is_fixed = getattr(function, "keywords", {})  # by a partial
        keywords = {name: value for name, value in offered.items() if name in parameters.keys() - is_fixed}
    keywords |= options
    require_callable_with("vec_env_fn", function, keywords, num_envs, seed)
    env = function(num_envs, seed, **copy.deepcopy(keywords))
    try:
        if render and "render_mode" not in keywords:
            for one in getattr(unwrapped(env), "envs", [env]):
                unwrapped(one).render_mode = "rgb_array"  # Most environments read this only when they draw.
        return _adapted(env, num_envs, seed, masked)
    except BaseException:
        close(env)  # Its threads would keep the process alive.
        raise


def _adapted(env: Any, num_envs: int, seed: int, masked: bool) -> VecEnv:
    from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

    _check(env, num_envs)
    if _is_for_rsl_rl(env):
        from ppg_mpi.envs.simulator import FromRslRl

        env = FromRslRl(env)
    first = env.reset(seed=seed) if takes_a_seed(env) else None
    if not isinstance(first, tuple) or len(first) != 2:
        raise InputError("The vector environment's reset must take seed=, and return (observations, info).")
    leaf = first[0]
    while isinstance(leaf, Mapping | tuple) and len(leaf):
        leaf = next(iter(leaf.values())) if isinstance(leaf, Mapping) else leaf[0]
    # Gymnasium's own classes take only arrays, whatever a wrapper makes of their observations.
    if not hasattr(leaf, "detach") or isinstance(unwrapped(env), SyncVectorEnv | AsyncVectorEnv):
        return VectorEnvs(env, first, num_envs, seed, masked)
    from ppg_mpi.envs.simulator import TorchEnvs  # Other tasks go without torch.

    return TorchEnvs(env, first, num_envs, seed, masked)


def _check(env: Any, num_envs: int) -> None:
    size = attribute(env, "num_envs") or attribute(env, "num_agents")  # The latter is PufferLib's.
    if hasattr(env, "possible_agents"):
        raise InputError(
            "vec_env_fn returned a PettingZoo environment. Give its function as env_name or env_fn."
        )
    if size is None or not hasattr(env, "step") or not (hasattr(env, "reset") or _is_for_rsl_rl(env)):
        raise InputError(
            f"vec_env_fn must return a Gymnasium vector environment of {num_envs}, or a simulator with "
            f"num_envs, reset and step, not {env!r:.80}."
        )
    if size != num_envs:
        raise InputError(
            f"vec_env_fn was asked for {num_envs} environments, and made {size}. Have it pass on its first "
            "argument: evaluation asks for another number than training does."
        )
    if hasattr(env, "get_wrapper_attr") and hasattr(unwrapped(env), "reconfiguration_freq"):
        raise InputError("A bare ManiSkill environment never resets itself. Wrap it in ManiSkillVectorEnv.")


def _is_for_rsl_rl(env: Any) -> bool:
    return hasattr(env, "get_observations") and hasattr(env, "num_actions")
