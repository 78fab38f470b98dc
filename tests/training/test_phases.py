"""An extension's own phases, state, infos and choice of episodes."""

import os
import signal
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

from ppg_mpi import Config, Extension, Phase, Trainer
from ppg_mpi.envs import make_envs
from ppg_mpi.errors import SharedError
from tests.envs.toys import short_cartpole, vector_cartpole
from tests.tasks import CARTPOLE, PROCGEN, fingerprint, outcome, rows, train_fn, trained

pytestmark = pytest.mark.slow


class Judge(Extension):
    def __init__(self, model, **schedule):
        self.judge, self.schedule = nn.Linear(1, 1), {"keep": 2, "updates": 3, "steps": 20} | schedule
        self.rollouts, self.drawn = [], []

    def reward(self, batch):
        self.rollouts.append(batch)
        return 100 * batch.reward

    def phases(self):
        return [
            Phase("judge", self.judge_loss, torch.optim.SGD(self.judge.parameters(), 0.1), **self.schedule)
        ]

    def judge_loss(self, model, batch):
        self.drawn.append(batch)
        return {"fit": (self.judge(batch.reward[..., None]) + model.run(batch).value.mean()).square().mean()}


def transitions(batch):
    fields = (
        batch.obs,
        batch.next_obs,
        batch.action,
        batch.reward,
        batch.terminated,
        batch.log_prob,
        batch.policy,
    )
    columns = [field.flatten(0, 1).reshape(batch.steps, -1).double() for field in fields]
    return [row.numpy().tobytes() for row in torch.cat(columns, 1)]


@pytest.mark.parametrize(
    "task",
    [
        CARTPOLE | {"env_name": "tests.envs.toys:short_cartpole", "env_kwargs": {"limit": 11}},
        CARTPOLE | {"recurrent": "gru", "nminibatch": 8, "staleness": 1},
        PROCGEN | {"aux_store": "replay", "env_name": "maze", "workers": 1, "interacts_total": 160},
    ],
)
def test_a_phase_draws_what_was_played_in_its_last_iterations(task):
    trainer = Trainer(Config(**task), extension=partial(Judge, every=2))
    for _ in range(4):
        trainer.step()
    seen = trainer.extension
    own = [one for one in seen.rollouts if one.worker == 0]
    drawn = [one for one in seen.drawn if one.worker == 0]
    assert len(drawn) == 2 * 3 and {(one.steps, one.phase) for one in drawn} == {(20, "judge")}
    third, fourth = (set(transitions(one)) for one in own[2:4])
    last = {row for one in drawn[3:] for row in transitions(one)}
    assert last <= third | fourth and last & third and last & fourth
    assert all(one.target.isfinite().all() for one in drawn)


def test_next_obs_is_an_episodes_true_last_observation():
    trainer = trained(CARTPOLE | {"nstep": 32}, env_fn=lambda: short_cartpole(14), extension=Judge)
    env, ends = gymnasium.make("CartPole-v1").unwrapped, []
    for batch in trainer.extension.rollouts:
        for at in map(tuple, batch.done.nonzero()):
            env.reset()
            env.state = batch.obs[at].numpy()
            final, _, fell, *_ = env.step(int(batch.action[at]))
            np.testing.assert_allclose(batch.next_obs[at], final, atol=1e-5)
            ends.append((fell, bool(batch.terminated[at])))
    assert set(ends) == {(True, True), (False, False)}


def test_a_phase_trains_its_own_weights_and_no_others():
    class Idle(Judge):
        def phases(self):
            return []

    class Meddling(Judge):
        def loss(self, model, batch, outputs):
            return {"pull": self.judge.weight.sum()}

    alone, idle = (trained(CARTPOLE | {"kernel": "torch"}, extension=one) for one in (Judge, Idle))
    assert fingerprint(alone.model) == fingerprint(idle.model)
    assert fingerprint(alone.extension) != fingerprint(idle.extension)
    assert fingerprint(trained(CARTPOLE, extension=Meddling).extension) == fingerprint(alone.extension)
    assert trained(CARTPOLE, extension=Judge).runtime.kernels.policy_update.fused


class Interrupted(Extension):
    """Sends a signal from within an update of its phase, if the environment says which."""

    def __init__(self, model):
        self.model, self.noise = model, np.random.default_rng(0)

    def phases(self):
        optimizer = torch.optim.Adam(self.model.parameters(), 0.01)
        return [Phase("own", self.own_loss, optimizer, keep=3, every=2, updates=4, steps=8)]

    def own_loss(self, model, batch):
        calls = self.worker_state["calls"] = self.worker_state.get("calls", 0) + 1
        if str(calls) == os.environ.get("STOP_AT") and batch.worker == 0:
            os.kill(os.getpid(), signal.SIGUSR1)
        return {"value": calls * self.noise.random() * model.run(batch).value.square().mean()}


@pytest.mark.parametrize("call", [1, 3, 4, 6])
def test_a_run_stops_and_resumes_inside_a_phase(call, tmp_path, monkeypatch):
    train_fn(**CARTPOLE, extension=Interrupted, log_dir=tmp_path / "whole")
    assert [bool(row["Extra/own/value"]) for row in rows(tmp_path / "whole")] == [0, 1, 0, 1, 0]
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setenv("STOP_AT", str(call))
        train_fn(**CARTPOLE, extension=Interrupted, log_dir=tmp_path / "broken")
    train_fn(extension=Interrupted, log_dir=tmp_path / "broken", resume=True)
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")


def test_each_worker_has_its_own_attributes_and_gets_the_users_assignments():
    class Counting(Extension):
        def __init__(self, model):
            self.calls, self.options, self.seen = 0, {"factor": 1}, []

        def reward(self, batch):
            self.calls += 1
            self.worker_state.setdefault("name", batch.worker)
            self.seen.append((self.worker_state["name"], self.calls, self.options["factor"], len(self.seen)))
            return batch.reward

    trainer = Trainer(Config(**CARTPOLE), extension=Counting)
    trainer.step()
    trainer.extension.options["factor"] = 5
    trainer.step()
    trainer.extension.calls = 10
    trainer.step()
    assert trainer.extension.seen == [
        (worker, *rest) for rest in [(1, 1, 0), (2, 5, 1), (11, 5, 2)] for worker in (0, 1)
    ]


class Levels(Judge):
    info_keys = ("level",)

    def episode_options(self):
        self.chosen = [*getattr(self, "chosen", []), 3 + int(torch.randint(4, ()))]
        return {"level": self.chosen[-1]}


def test_procgen_plays_the_chosen_levels_and_renders_them_again():
    task = PROCGEN | {"env_name": "bigfish", "num_levels": 9, "workers": 1, "num_envs": 2, "nstep": 128}
    task |= {"interacts_total": 768, "n_aux_epochs": 1}
    kept, replayed = (trained(task | {"aux_store": way}, extension=Levels) for way in ("memory", "replay"))
    assert fingerprint(kept.model) == fingerprint(replayed.model)
    obs, done, level = (
        torch.cat(column, 1)
        for column in zip(
            *((one.obs, one.done, one.info["level"]) for one in kept.extension.rollouts), strict=True
        )
    )
    begins = [(0, 0), (1, 0), *((env, t + 1) for t, env in done[:, :-1].T.nonzero().tolist())]
    assert len(begins) > 3 and [level[at] for at in begins] == kept.extension.chosen[: len(begins)]
    for at in begins:
        alone = make_envs("bigfish", 1, 0, num_levels=1, start_level=int(level[at]))
        assert np.array_equal(obs[at], alone.observe()[0])


def with_methods(**methods):
    return type("Mine", (Judge,), methods)


def phase_with(*changes, **options):
    def phases(self):
        given = dict(enumerate(["own", self.judge_loss, torch.optim.SGD(self.judge.parameters(), 0.1)]))
        return [Phase(*(given | dict(changes)).values(), **options)]

    return with_methods(phases=phases)


@pytest.mark.parametrize(
    ("extension", "settings", "message"),
    [
        (with_methods(phases=lambda self: None), {}, "Mine.phases must return a list"),
        (with_methods(phases=lambda self: Judge.phases(self) * 2), {}, "two phases one name"),
        (phase_with((0, "policy")), {}, "cannot be named 'policy'"),
        (phase_with((2, "adam")), {}, "a torch optimizer"),
        (
            phase_with((2, torch.optim.SGD([nn.Parameter(torch.ones(1))], 1))),
            {},
            "weights that the extension lacks",
        ),
        (phase_with(keep=0), {}, "1 or more, as keep"),
        (phase_with(keep=10**10), {"interacts_total": 10**13}, "Lower the keep=10,000,000,000"),
        (with_methods(info_keys="level"), {}, "Mine.info_keys must be names"),
        (Extension, {"objective": "none"}, "nothing would learn"),
        (None, {"objective": "none"}, "Give an extension"),
        (Levels, {"vec_env_fn": vector_cartpole}, "episode_options needs Procgen or single"),
    ],
)
def test_a_bad_extension_is_refused_before_training(extension, settings, message):
    with pytest.raises(ValueError, match=message):
        train_fn(**CARTPOLE | settings, extension=extension, log_dir=None, callback=pytest.fail)


def judge_loss(self, model, batch):
    return {"fit": self.judge(batch.reward) * self.factor}


@pytest.mark.parametrize(
    ("methods", "settings", "message"),
    [
        ({"judge_loss": judge_loss, "factor": 1}, CARTPOLE, "Mine.judge_loss must return a scalar"),
        ({"judge_loss": lambda *_: {"fit": torch.nan}}, CARTPOLE, "judge loss returned NaN"),
        ({"judge_loss": lambda self, *_: self.judge.bias.detach().add_(1)}, CARTPOLE, "changed a weight"),
        ({"episode_options": lambda self: 3}, CARTPOLE, "Mine.episode_options must return None"),
        ({"episode_options": lambda self: {"level": 5}}, PROCGEN | {"num_levels": 5}, "run's 5 levels"),
        ({"episode_options": lambda self: {"levle": 1}}, PROCGEN, "episode_options must return"),
    ],
)
def test_a_wrong_result_names_its_method(methods, settings, message):
    with pytest.raises(SharedError, match=message):
        trained(settings, extension=with_methods(**methods))
