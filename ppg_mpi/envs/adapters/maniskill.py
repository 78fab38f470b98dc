"""ManiSkill's environments, bare or inside a ManiSkillVectorEnv."""

from typing import Any

from ppg_mpi.envs.adapters.base import Adapter, unwrapped


class FromManiSkill(Adapter):
    @staticmethod
    def suits(env: Any) -> bool:
        return hasattr(unwrapped(env), "reconfiguration_freq") or any(
            hasattr(layer, "ignore_terminations") for layer in _layers(env)
        )

    def autoreset_mode(self) -> Any:
        """Only ManiSkillVectorEnv resets, and its metadata say so even if that is turned off."""
        resets = any(getattr(layer, "auto_reset", False) for layer in _layers(self.env))
        return "SameStep" if resets else "Disabled"

    def reset_some(self, ended: Any) -> tuple[Any, Any]:
        return self.env.reset(options={"env_idx": ended.nonzero()[:, 0]})

    def clock(self) -> tuple[Any, Any] | None:
        task = unwrapped(self.env)
        limits = [limit for layer in _layers(self.env) if (limit := vars(layer).get("_max_episode_steps"))]
        # A task that rebuilds its scene at resets can only reset all of its environments together.
        if getattr(task, "reconfiguration_freq", 0) or not limits or not hasattr(task, "elapsed_steps"):
            return None
        return task.elapsed_steps, min(limits)


def _layers(env: Any) -> list[Any]:
    """From the outermost on. ManiSkillVectorEnv has its environment under another name than wrappers do."""
    own = getattr(env, "__dict__", {})
    inner = own.get("env", own.get("_env"))
    return [env, *_layers(inner)] if hasattr(inner, "step") else [env]
