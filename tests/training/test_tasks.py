"""Memory, named observations, mixed actions, masks, and the ways to make environments."""

import json
import math
import tempfile
from functools import partial
from unittest import mock

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st

from ppg_mpi import DDPPO, Config, Extension, Trainer, cli, load_policy
from ppg_mpi.errors import InputError, SharedError
from tests.envs import toys
from tests.tasks import CARTPOLE, PROCGEN, SCHEDULE, Witness, fingerprint, outcome, rows, train_fn, trained

pytestmark = pytest.mark.slow
SMALL = SCHEDULE | {"chans": (4,), "outsize": 8, "hidden_sizes": (16,), "recurrent_size": 16}
LEARNING = SMALL | {"num_envs": 16, "nminibatch": 4, "lr": 0.01, "n_pi": 0, "interacts_total": 30 * 256}


def played(policy, env, episodes):
    total = 0
    for seed in range(episodes):
        (obs, _), over = env.reset(seed=seed), False
        policy.reset()
        while not over:
            obs, reward, over, _, _ = env.step(policy.act(obs, deterministic=True))
            total += reward
    return total / episodes


@pytest.mark.parametrize(
    "more", [{"recurrent": "gru"}, {"recurrent": "lstm", "arch": "shared", "objective": "vtrace"}]
)
def test_memory_solves_what_cannot_be_solved_without(more, tmp_path, capsys):
    task = LEARNING | {"env_name": "tests.envs.toys:Glimpse", "log_info": "won"}
    row = train_fn(**task | more, log_dir=tmp_path).stats
    assert row["EpRewMean"] == row["Info/won"] > 0.9
    assert played(load_policy(tmp_path), toys.Glimpse(), 20) == 1
    capsys.readouterr()
    cli.main(["eval", str(tmp_path), "--episodes=20", "--deterministic", "--json"])
    report = json.loads(capsys.readouterr().out)["train"]
    assert report["mean_return"] == report["info"]["won"] == 1
    assert trained(task | more | {"recurrent": "none"}).stats()["EpRewMean"] < 0.65


@pytest.mark.parametrize(
    "more",
    [
        {"arch": "dual", "recurrent": "lstm", "nminibatch": 8, "aux_mbsize": 0.25},
        {
            "arch": "shared",
            "recurrent": "gru",
            "minibatch_unit": "step",
            "nminibatch": 7,
            "aux_fraction": 0.5,
        },
        {"arch": "detach", "recurrent": "lstm", "objective": "vtrace", "staleness": 1, "micro_batch": 3},
        {"arch": "dual", "recurrent": "gru", "kl_ewma_decay": 0.9, "staleness": 2, "n_epoch_vf": 2},
    ],
)
def test_training_sees_the_outputs_that_acting_saw(more):
    """With no learning they are equal only if each sequence starts from its stored state, and is cleared in
    time.
    """
    errors, values = [], {}

    class Comparing(Extension):
        def reward(self, batch):
            values.update(
                zip(map(tuple, batch.obs.flatten(0, 1).tolist()), batch.value.flatten().tolist(), strict=True)
            )
            return batch.reward

        def loss(self, model, batch, outputs):
            then = torch.tensor([values[tuple(obs)] for obs in batch.obs.flatten(0, 1).tolist()])
            errors.append((outputs.value.flatten() - then).abs().max().item())
            if batch.phase == "auxiliary":
                errors.append((outputs.policy - batch.old_policy).abs().max().item())
            return {}

    task = {"env_name": "tests.envs.toys:short_cartpole", "env_kwargs": {"limit": 11}, "lr": 0, "aux_lr": 0}
    row = trained(SMALL | task | more, extension=Comparing).stats()
    assert max(errors) < 1e-6 and row["Opt/approxkl"] < 1e-12 and row["EpLenMean"] <= 11


def test_bootstraps_use_the_state_that_the_episode_had_reached():
    task = {
        "env_name": "tests.envs.toys:short_cartpole",
        "env_kwargs": {"limit": 5},
        "interacts_total": 64,
        "lr": 0,
    }
    trainer = trained(SMALL | task | {"recurrent": "lstm"}, extension=Witness)
    batch, model = trainer.extension.rollouts[0], trainer.model
    env = gymnasium.make("CartPole-v1").unwrapped
    env.reset()
    env.state = batch.obs[0, 4].numpy()
    final = torch.tensor(env.step(int(batch.action[0, 4]))[0])

    def last_value(obs):
        return model.run(batch.replace(obs=obs[None], state=None, done=None)).value[0, -1].item()

    assert batch.timeout_value[0, 4] == pytest.approx(
        last_value(torch.cat([batch.obs[0, :5], final[None]])), abs=1e-6
    )
    assert model.run(batch.after).value[0, 0].item() == pytest.approx(
        last_value(batch.next_obs[0, 4:].index_copy(0, torch.tensor(0), batch.obs[0, 5:6])), abs=1e-6
    )


def test_a_policy_remembers_each_row_until_it_is_reset(tmp_path):
    train_fn(**SMALL, env_name="Pendulum-v1", recurrent="gru", log_dir=tmp_path)
    policy, obs = load_policy(tmp_path), np.ones((3, 3), np.float32)
    first, second = policy.act(obs, True), policy.act(obs, True)
    policy.reset([False, True, False])
    policy.reset([2])
    assert (first != second).all() and (policy.act(obs, True) == first)[:, 0].tolist() == [False, True, True]
    with pytest.raises(ValueError, match=r"Call reset\(\)"):
        policy.act(obs[0])


def test_ddppo_with_memory():
    ddppo = DDPPO(CARTPOLE | {"recurrent": "gru"}, 32, num_sgd_iter=2, sgd_minibatch_size=4)
    before = ddppo.model.policy_core.cell.weight_hh.clone()
    ddppo.step()
    assert not ddppo.local_model.policy_core.cell.weight_hh.equal(before)


def nested(leaves):
    def containers(inner):
        dicts = st.dictionaries(st.sampled_from(["a", "b.c", "keys", "é"]), inner, min_size=1, max_size=2)
        return dicts.map(spaces.Dict) | st.lists(inner, min_size=1, max_size=2).map(spaces.Tuple)

    return st.recursive(leaves, containers, max_leaves=4)


SHAPES = st.sampled_from([(1,), (3,), (2, 2)])
SIMPLE = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-2, 2)),
    SHAPES.map(lambda shape: spaces.MultiDiscrete(np.full(shape, 3), start=np.full(shape, -1))),
    SHAPES.map(spaces.MultiBinary),
    st.builds(
        spaces.Box, st.just(-1), st.just(2), SHAPES | st.just(()), st.sampled_from([np.float32, np.float64])
    ),
)
IMAGES = st.sampled_from([((5, 7, 1), np.uint8), ((3, 6, 6), np.float32), ((17, 17), np.uint8)]).map(
    lambda form: spaces.Box(0, 255, *form)
)


@settings(max_examples=30)
@given(nested(SIMPLE | IMAGES), nested(SIMPLE), st.sampled_from(["none", "gru"]), st.booleans())
def test_any_spaces_train_resume_and_evaluate(observation_space, action_space, recurrent, normalize):
    env_fn = partial(toys.Anything, observation_space, action_space)
    sizes = {
        "workers": 1,
        "num_envs": 2,
        "n_aux_epochs": 1,
        "interacts_total": 48,
        "eval_every": 48,
        "eval_episodes": 2,
    }
    options = SMALL | sizes | {"env_fn": env_fn, "recurrent": recurrent, "normalize_obs": normalize}
    with tempfile.TemporaryDirectory() as folder:
        whole = train_fn(**options, log_dir=f"{folder}/whole").model
        train_fn(**options | {"interacts_total": 32}, log_dir=f"{folder}/parts")
        assert fingerprint(train_fn(**options, log_dir=f"{folder}/parts", resume=True).model) == fingerprint(
            whole
        )
        assert math.isfinite(float(rows(f"{folder}/parts", "eval")[-1]["Eval/EpRewMean"]))
        assert action_space.contains(load_policy(f"{folder}/parts").act(observation_space.sample()))


def test_an_image_beside_a_vector_is_learned_from():
    task = {"env_name": "tests.envs.toys:Glimpse", "env_kwargs": '{"image": true, "delay": 0}', "lr": 0.003}
    assert trained(LEARNING | task).stats()["EpRewMean"] > 0.9


def test_encoders_and_extensions_get_named_tensors():
    shapes = {"arm/0": (3,), "arm/1": (5,), "arm/2": (5, 5, 2), "camera": (16, 16, 3)}
    seen = set()

    class Encoder(torch.nn.Linear):
        def __init__(self, given):
            assert given == shapes
            super().__init__(3, 4)

        def forward(self, obs):
            seen.add((obs["camera"].dtype, torch.is_grad_enabled(), bool(obs["camera"].any())))
            return super().forward(obs["arm/0"])

    class Blind(Witness):
        def augment(self, obs):
            return obs | {"camera": obs["camera"] * 0}

        def loss(self, model, batch, outputs):
            with torch.no_grad():
                return {"same": (model.run(batch).value - outputs.value).abs().max()}

    trainer = Trainer(
        Config(**SMALL, env_name="tests.envs.toys:robot", normalize_obs=True),
        encoder=Encoder,
        extension=Blind,
    )
    seen.clear()
    assert trainer.step()["Extra/same"] == 0
    assert seen == {(torch.uint8, True, False), (torch.uint8, False, True)}
    rollouts = trainer.extension.rollouts
    assert {name: part.shape[2:] for name, part in rollouts[0].next_obs.items()} == shapes
    torch.testing.assert_close(
        trainer.model.normalizer.mean[:3], torch.cat([one.obs["arm/0"] for one in rollouts]).mean((0, 1))
    )


@pytest.mark.parametrize("way", ["info", "obs", "method"])
@pytest.mark.parametrize(
    "more",
    [
        {"env_kwargs": {"sizes": [2, 4]}, "kl_ewma_decay": 0.9, "staleness": 1},
        {"objective": "vtrace", "staleness": 1},
        {"objective": "vtrace", "kernel": "torch", "recurrent": "gru"},
        {"staleness": 1, "aux_fraction": 0.5},
    ],
)
def test_a_masked_action_is_never_taken_and_all_stays_finite(way, more, tmp_path):
    task = {"env_name": "tests.envs.toys:Picky", "action_mask": True, "eval_every": 10**6, "eval_episodes": 3}
    more = more | {"env_kwargs": more.get("env_kwargs", {}) | {"way": way}}
    row = train_fn(**SMALL | task | more, log_dir=tmp_path).stats
    assert all(map(math.isfinite, row.values()))
    # Near-uniform over 1 to n legal choices; without the mask it would be log n.
    uniform = sum(math.lgamma(size + 1) / size for size in more["env_kwargs"].get("sizes", [4]))
    assert row["Opt/entropy"] == pytest.approx(uniform, abs=0.2) and row["Opt/approxkl"] < 1e-3
    assert all(0 <= float(one["unscaled/pol_distance"]) < 1e-2 for one in rows(tmp_path, "aux_phase"))
    policy, env = load_policy(tmp_path), toys.Picky(**more["env_kwargs"])
    for seed in range(10):
        obs, _ = env.reset(seed=seed)
        env.step(policy.act(obs, mask=None if way == "obs" else env.legal))
    with pytest.raises(ValueError, match="no legal action"):
        policy.act(obs, mask=np.zeros(sum(env.sizes)))


@pytest.mark.parametrize(
    ("task", "error", "message"),
    [
        (
            {"env_name": "tests.envs.toys:Picky", "env_kwargs": {"stuck_after": 2}},
            SharedError,
            r"Environment 0 of worker 0 \(tests.envs.toys:Picky\) has no legal",
        ),
        ({"env_name": "CartPole-v1"}, InputError, r"CartPoleEnv has no info\[.action_mask"),
        ({"env_name": "coinrun"}, InputError, "for Gymnasium environments"),
    ],
)
def test_masks_that_cannot_work(task, error, message):
    with pytest.raises(error, match=message):
        trained(SMALL | task | {"action_mask": True})


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("sizes", [(4,), (2, 3)])
def test_vector_environments_of_any_mode_give_the_same_run(sizes, mode, tmp_path, capsys):
    def vector(mode):
        make = partial(toys.Picky, "info", sizes)
        return lambda num_envs, seed: SyncVectorEnv([make] * num_envs, autoreset_mode=mode)

    options = SMALL | {"action_mask": True, "eval_every": 320, "eval_episodes": 2}
    train_fn(**options, vec_env_fn=vector(AutoresetMode.SAME_STEP), log_dir=tmp_path / "a")
    assert "resuming  replays every step" in capsys.readouterr().out
    train_fn(
        **options | {"interacts_total": 192, "eval_every": None},
        vec_env_fn=vector(mode),
        log_dir=tmp_path / "b",
    )
    with pytest.raises(InputError, match="vec_env_fn"):
        train_fn(log_dir=tmp_path / "b", resume=True)
    train_fn(**options, vec_env_fn=vector(mode), log_dir=tmp_path / "b", resume=True)
    assert (
        outcome(tmp_path / "a") == outcome(tmp_path / "b") and rows(tmp_path / "a")[-1]["EpLenMean"] == "5.0"
    )


def test_a_step_that_only_resets_is_no_episode_and_carries_no_return():
    trainer = trained(
        SMALL | {"nstep": 64, "interacts_total": 512}, vec_env_fn=toys.vector_cartpole, extension=Witness
    )
    batch, row = trainer.extension.rollouts[0], trainer.stats()
    resets = batch.reward == 0
    assert resets.any() and batch.done[resets].all() and batch.done.roll(1, 1)[resets].all()
    assert torch.equal(batch.real, ~resets)
    assert row["EpRewMean"] == row["EpLenMean"] > 15


def test_a_long_vector_run_resumes_inexactly_and_says_so(tmp_path, capsys):
    with mock.patch("ppg_mpi.envs.vector.MAX_REPLAY_STEPS", 10):
        train_fn(**SMALL, vec_env_fn=toys.vector_cartpole, log_dir=tmp_path)
        train_fn(vec_env_fn=toys.vector_cartpole, log_dir=tmp_path, resume=True, interacts_total=384)
    assert "The resume is inexact" in capsys.readouterr().err


def test_another_environment_for_evaluation(tmp_path):
    train_fn(
        **CARTPOLE,
        eval_env_fn=lambda: toys.short_cartpole(3),
        eval_every=320,
        eval_episodes=2,
        log_dir=tmp_path,
    )
    assert rows(tmp_path, "eval")[0]["Eval/EpLenMean"] == "3.0" and float(rows(tmp_path)[-1]["EpLenMean"]) > 3


def test_an_evaluation_environment_with_other_spaces_is_refused_at_the_start():
    with pytest.raises(InputError, match="eval_env_fn"):
        Trainer(Config(**CARTPOLE), eval_env_fn=lambda: gymnasium.make("Acrobot-v1"))


def test_a_misspelt_info_is_pointed_out(capsys):
    train_fn(**SMALL, env_fn=toys.Glimpse, log_info="won,wno", log_dir=None)
    printed = capsys.readouterr()
    assert printed.err.count("Info/wno") == 1 and "Info/won" not in printed.err


def test_a_factory_with_options_is_evaluated_and_filmed(tmp_path, capsys):
    (tmp_path / "a.toml").write_text(
        'env_name = "tests.envs.toys:short_cartpole"\nrecurrent = "gru"\n[env_kwargs]\nlimit = 4\n'
    )
    assert (
        cli.main(
            [
                "train",
                f"--config={tmp_path}/a.toml",
                "--preset=control",
                "--interacts_total=1",
                "--nstep=8",
                f"--log_dir={tmp_path}/run",
            ]
        )
        == 0
    )
    capsys.readouterr()
    assert cli.main(["eval", f"{tmp_path}/run", "--episodes=2", "--json", f"--video={tmp_path}/a.mp4"]) == 0
    assert json.loads(capsys.readouterr().out)["train"]["mean_length"] == 4 and (tmp_path / "a.mp4").exists()


def test_clipped_rewards_are_learned_from_and_logged_whole():
    row = trained(CARTPOLE | {"clip_reward": 0.25, "normalize_reward": False}).stats()
    assert row["Misc/FrameRewMean"] == 0.25 and row["EpRewMean"] == row["EpLenMean"]


def test_info_is_logged_for_procgen_and_must_be_a_number():
    sizes = {
        "env_name": "starpilot",
        "nstep": 128,
        "interacts_total": 1,
        "workers": 1,
        "num_levels": 1,
        "start_level": 7,
    }
    assert trained(PROCGEN | sizes | {"log_info": "prev_level_seed"}).stats()["Info/prev_level_seed"] == 7
    with pytest.raises(SharedError, match=r"info\['action_mask'\] is array"):
        trained(SMALL | {"env_name": "tests.envs.toys:Picky", "log_info": "action_mask", "action_mask": True})
