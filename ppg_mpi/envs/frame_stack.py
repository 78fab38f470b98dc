"""The setting `frame_stack`, which joins an episode's last few observations into one."""

from collections.abc import Callable
from typing import Any

from ppg_mpi.envs.masks import MASK_KEY
from ppg_mpi.errors import InputError


def cannot_stack(task: str) -> InputError:
    """Return the error for a task that does not support `frame_stack`."""
    return InputError(
        f"frame_stack is for Gymnasium environments that are made one by one, and {task} is not one. "
        "Leave it out, and use a recurrent policy instead, with recurrent=gru."
    )


def with_stacked_frames(make: Callable[[], Any], count: int | None) -> Callable[[], Any]:
    """Wrap a function that makes an environment, so that the environment stacks `count` observations.

    At the start of an episode, the stack is padded with copies of the first observation.
    """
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
