"""The adapter for ManiSkill."""

from typing import Any

from ppg_mpi.envs.adapters.base import Adapter, unwrapped


class FromManiSkill(Adapter):
    """Adapts a ManiSkill environment, either bare or inside a ManiSkillVectorEnv."""

    @staticmethod
    def suits(env: Any) -> bool:
        """Whether `env` has the attributes of a ManiSkill task or of a ManiSkillVectorEnv."""
        return hasattr(unwrapped(env), "reconfiguration_freq") or any(
            hasattr(layer, "ignore_terminations") for layer in _layers(env)
        )

    def autoreset_mode(self) -> Any:
        """Return "SameStep" if a ManiSkillVectorEnv has `auto_reset` on, and otherwise "Disabled".

        The metadata cannot be used, because they declare automatic resets even when those are off.
        """
        resets = any(getattr(layer, "auto_reset", False) for layer in _layers(self.env))
        return "SameStep" if resets else "Disabled"

    def reset_some(self, ended: Any) -> tuple[Any, Any]:
        """Reset the environments flagged in the bool (N,) tensor `ended`, and return (observations, info)."""
        return self.env.reset(options={"env_idx": ended.nonzero()[:, 0]})

    def clock(self) -> tuple[Any, Any] | None:
        """Return the task's `elapsed_steps` and its time limit, or None if episodes cannot be staggered."""
        task = unwrapped(self.env)
        limits = [limit for layer in _layers(self.env) if (limit := vars(layer).get("_max_episode_steps"))]
        # A ManiSkill task that rebuilds its scene at resets can only reset all its environments together, so
        # their time-outs cannot be staggered.
        if getattr(task, "reconfiguration_freq", 0) or not limits or not hasattr(task, "elapsed_steps"):
            return None
        return task.elapsed_steps, min(limits)


def _layers(env: Any) -> list[Any]:
    """List the layers, outermost first. ManiSkillVectorEnv keeps its environment in `_env`, not in `env`."""
    own = getattr(env, "__dict__", {})
    inner = own.get("env", own.get("_env"))
    return [env, *_layers(inner)] if hasattr(inner, "step") else [env]
