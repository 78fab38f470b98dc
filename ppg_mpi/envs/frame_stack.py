"""`frame_stack`: an episode's last observations as one."""

from collections.abc import Callable
from typing import Any

from ppg_mpi.envs.masks import MASK_KEY
from ppg_mpi.errors import InputError


def cannot_stack(task: str) -> InputError:
    return InputError(
        f"frame_stack is for Gymnasium environments that are made one by one, and {task} is none. "
        "Leave it out, and give the policy a memory with recurrent=gru."
    )


def with_stacked_frames(make: Callable[[], Any], count: int | None) -> Callable[[], Any]:
    """At an episode's start, its first observation stands in for the earlier ones."""
    if count is None:
        return make
    import gymnasium

    def make_wrapped() -> Any:
        env = make()
        problem = None
        if not isinstance(env, gymnasium.Env):
            problem = cannot_stack(f"a {type(env).__name__}")
        elif (
            isinstance(env.observation_space, gymnasium.spaces.Dict)
            and MASK_KEY in env.observation_space.spaces
        ):
            problem = InputError(
                f"frame_stack would stack the observation's {MASK_KEY} too. Put the mask in the info instead."
            )
        if problem:
            getattr(env, "close", lambda: None)()
            raise problem
        return gymnasium.wrappers.FrameStackObservation(env, count)

    return make_wrapped
