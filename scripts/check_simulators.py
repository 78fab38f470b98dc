"""Train on the simulators' real packages, on a CPU, and compare the logs with what the simulators did.

    python -m scripts.check_simulators [mjlab] [maniskill] [pufferlib]

Those packages are heavy and pin other versions of ours, so install them in an environment of their own.
ManiSkill needs a Vulkan driver even where it draws nothing; Mesa's lavapipe will do. PufferLib puts a link
named `resources` in the current folder.
"""

import contextlib
import io
import math
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch

from ppg_mpi import Config, Extension, Trainer, cli, load_policy, train_fn

SMALL = {"preset": "control", "workers": 1, "seed": 1, "threads": 1, "quiet": True, "lr_decay": False}
SMALL |= {"n_epoch_pi": 4, "n_epoch_vf": 4}


class Keeper(Extension):
    """Keeps the last rollout."""

    def reward(self, batch: Any) -> Any:
        self.__class__.rollout = batch  # type: ignore[attr-defined]
        return batch.reward


def report(claim: str, holds: Any, seen: object = "") -> None:
    print(f"{'ok  ' if holds else 'FAIL'} {claim} {seen}", file=sys.__stdout__, flush=True)
    if not holds:
        failures.append(claim)


def one_rollout(make: Callable[..., Any], num_envs: int, nstep: int) -> tuple[Any, dict[str, float]]:
    settings = {name: value for name, value in SMALL.items() if name != "preset"}
    config = Config.from_preset("control", **settings, num_envs=num_envs, nstep=nstep)
    with Trainer(config, vec_env_fn=make, extension=Keeper) as trainer:
        row = trainer.step()
    return Keeper.rollout, row  # type: ignore[attr-defined]


def check_a_run(title: str, name: str, obs: Any, **settings: Any) -> None:
    """A resume must end where an unbroken run does, and its policy must be usable."""
    settings = SMALL | settings | {"vec_env_fn": f"scripts.check_simulators:{name}"}
    iteration = settings["workers"] * settings["num_envs"] * settings["nstep"]
    with tempfile.TemporaryDirectory() as folder:
        run = str(Path(folder, "run"))
        whole = train_fn(**settings, interacts_total=3 * iteration, log_dir=None).model.state_dict()
        train_fn(**settings, interacts_total=2 * iteration, log_dir=run)
        resumed = train_fn(log_dir=run, resume=True, interacts_total=3 * iteration).model.state_dict()
        report(f"{title}: a resume is exact", all(whole[key].equal(resumed[key]) for key in whole))
        report(f"{title}: eval", cli.main(["eval", run, "--episodes=2"]) == 0)
        report(f"{title}: export", cli.main(["export", run, f"--out={folder}/policy.onnx"]) == 0)
        report(f"{title}: load_policy", np.isfinite(load_policy(run).act(obs)).all())


def mjlab_cartpole(num_envs: int, seed: int, wrapped: bool = False, **changes: Any) -> Any:
    """Its episodes take 10 steps."""
    import mjlab.tasks  # noqa: F401
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.rl import RslRlVecEnvWrapper
    from mjlab.tasks.registry import load_env_cfg

    cfg = load_env_cfg("Mjlab-Cartpole-Balance")
    cfg.scene.num_envs = num_envs
    cfg.seed = seed
    cfg.episode_length_s = 9.5 * cfg.sim.mujoco.timestep * cfg.decimation
    vars(cfg).update(changes)
    env = ManagerBasedRlEnv(cfg, "cpu")
    return RslRlVecEnvWrapper(env, clip_actions=0.5) if wrapped else env


def check_mjlab() -> None:
    for wrapped in (False, True):
        title = "mjlab in rsl_rl's wrapper" if wrapped else "mjlab"
        for changes in ({}, {"is_finite_horizon": True}, {"auto_reset": False}):
            rollout, row = one_rollout(partial(mjlab_cartpole, wrapped=wrapped, **changes), 5, 30)
            case = f"{title} {changes}"
            is_finite = "is_finite_horizon" in changes
            report(f"{case}: the kind of end", rollout.terminated.equal(rollout.done & is_finite))
            report(f"{case}: spread ends", len(set(rollout.done.int().argmax(1).tolist())) == 5)
            report(f"{case}: whole episodes", row["EpLenMean"] == 10)
            report(f"{case}: all time out", row["Env/Episode_Termination/time_out"] == 1)
            # mjlab logs each reward term's sum over an episode, divided by the episode's seconds.
            logged = sum(value for name, value in row.items() if name.startswith("Env/Episode_Reward/"))
            seconds = 9.5 * 0.05
            returns = logged * seconds, row["EpRewMean"]
            report(f"{case}: its log gives our return", math.isclose(*returns, rel_tol=1e-5), returns)
        obs = {"actor": np.zeros(5)}
        check_a_run(title, "mjlab_cartpole", obs, env_kwargs={"wrapped": wrapped}, num_envs=4, nstep=8)


def maniskill_cube(num_envs: int, seed: int, bare: bool = False, **options: Any) -> Any:
    """On a CPU, ManiSkill holds one environment. Its episodes take 10 steps."""
    import mani_skill.envs  # noqa: F401
    from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

    backends = {"sim_backend": "physx_cpu", "render_backend": "none"}
    env = gymnasium.make("PickCube-v1", num_envs=num_envs, max_episode_steps=10, **backends)
    return env if bare else ManiSkillVectorEnv(env, record_metrics=True, **options)


def check_maniskill() -> None:
    for options in ({}, {"auto_reset": False}, {"bare": True}):
        rollout, row = one_rollout(partial(maniskill_cube, **options), 1, 40)
        case = f"ManiSkill {options}"
        report(f"{case}: whole episodes", row["EpLenMean"] == 10)
        report(f"{case}: a shorter first one", rollout.done[0, :9].any())
        ends = rollout.done[:, :-1]
        report(
            f"{case}: true last observations", (rollout.next_obs[:, :-1] != rollout.obs[:, :-1])[ends].any()
        )
        if "bare" not in options:
            returns = row["Env/return"], row["EpRewMean"]
            report(f"{case}: its log gives our return", math.isclose(*returns, rel_tol=1e-5), returns)
    check_a_run("ManiSkill", "maniskill_cube", np.zeros(42), num_envs=1, nstep=16)


def puffer_vector(num_envs: int, seed: int, task: str = "CartPole-v1", backend: str = "Serial") -> Any:
    import pufferlib
    import pufferlib.emulation
    import pufferlib.vector

    def make(buf: Any = None, seed: int = 0) -> Any:
        if task == "spread":
            from mpe2 import simple_spread_v4

            return pufferlib.emulation.PettingZooPufferEnv(
                simple_spread_v4.parallel_env(max_cycles=5), buf=buf
            )
        env = pufferlib.EpisodeStats(gymnasium.make(task, max_episode_steps=12))
        if task == "Pendulum-v1":  # With parts of two types, which PufferLib packs as bytes.
            space = gymnasium.spaces.Dict(
                a=gymnasium.spaces.Box(0, 9, (1,), np.uint8), b=env.observation_space
            )
            env = gymnasium.wrappers.TransformObservation(
                env, lambda obs: {"a": np.uint8([7]), "b": obs}, space
            )
        return pufferlib.emulation.GymnasiumPufferEnv(env, buf=buf)

    options = {"num_workers": 2, "overwork": True} if backend == "Multiprocessing" else {}
    count = num_envs // 3 if task == "spread" else num_envs
    return pufferlib.vector.make(make, backend=backend, num_envs=count, **options)


def puffer_squared(num_envs: int, seed: int) -> Any:
    from pufferlib.ocean.squared.squared import Squared

    return Squared(num_envs, log_interval=8, size=5, seed=seed)


def check_pufferlib() -> None:
    for backend in ("Serial", "Multiprocessing"):
        rollout, row = one_rollout(partial(puffer_vector, backend=backend), 4, 40)
        case = f"PufferLib's {backend}"
        report(f"{case}: only steps that pay are trained on", rollout.real.equal(rollout.reward == 1))
        lengths = row["Env/episode_length"], row["EpLenMean"]
        report(f"{case}: its log gives our length", math.isclose(*lengths), lengths)
    rollout, _ = one_rollout(partial(puffer_vector, task="Pendulum-v1"), 4, 16)
    radius = rollout.obs[..., 1:3].norm(dim=2)
    report("PufferLib: a packed Dict", (rollout.obs[..., 0] == 7).all() and torch.allclose(radius, radius**0))
    report(
        "PufferLib: PettingZoo inside",
        one_rollout(partial(puffer_vector, task="spread"), 6, 24)[1]["EpLenMean"] == 5,
    )
    check_a_run("PufferLib's Serial", "puffer_vector", np.zeros(4), num_envs=4, nstep=16)
    _, row = one_rollout(puffer_squared, 4, 16)
    returns = row["Env/episode_return"], row["EpRewMean"]
    report("PufferLib's Squared: its log gives our return", math.isclose(*returns, abs_tol=1e-5), returns)
    check_a_run("PufferLib's Squared", "puffer_squared", np.zeros(25), workers=2, num_envs=4, nstep=16)
    task = {"vec_env_fn": puffer_squared, "num_envs": 64, "nstep": 16, "lr": 3e-3, "interacts_total": 100_000}
    score = train_fn(**SMALL | task, log_dir=None).stats["EpRewMean"]
    report("PufferLib's Squared: it is learned", score > 0.9, score)


CHECKS = {"mjlab": check_mjlab, "maniskill": check_maniskill, "pufferlib": check_pufferlib}
failures: list[str] = []

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(CHECKS):
        sys.exit(f"There is no check of {unknown.pop()}. There are {', '.join(CHECKS)}.")
    with contextlib.redirect_stdout(io.StringIO()):  # The simulators print tables about themselves.
        for library in sys.argv[1:] or CHECKS:
            CHECKS[library]()
    sys.exit(bool(failures))
