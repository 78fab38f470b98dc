"""Recording episodes, reading them, and cloning them."""

import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from ppg_mpi import Config, Trainer, cli, load_policy, read_demonstrations
from ppg_mpi.data.demonstrations import Demonstration, for_model
from ppg_mpi.envs import ActionSpec, ObservationSpec
from ppg_mpi.envs.task import EnvFunctions
from ppg_mpi.errors import InputError
from ppg_mpi.job.choosing import choose_settings
from ppg_mpi.runs.demonstrations import flattened, write_demonstrations
from tests.games.recordings import CARTPOLE_SHOWN, QUIZ_SHOWN, play
from tests.lessons import Quiz
from tests.tasks import CARTPOLE, PROCGEN, fingerprint, rows, train_fn, trained

CLONE = CARTPOLE | {"demonstrations": CARTPOLE_SHOWN, "clone_updates": 10, "hidden_sizes": (8,), "n_pi": 0}
SPACES = st.recursive(
    st.sampled_from(
        [
            spaces.Discrete(3, start=-1),
            spaces.MultiDiscrete([2, 3]),
            spaces.MultiBinary(2),
            spaces.Box(-2, 5, (2, 2)),
        ]
    ),
    lambda parts: (
        st.lists(parts, min_size=1, max_size=2).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("ab"), parts, min_size=1).map(spaces.Dict)
    ),
    max_leaves=4,
)


@given(seen=SPACES, chosen=SPACES)
def test_any_spaces_come_back_from_a_file_in_the_models_form(seen, chosen, tmp_path_factory):
    observation, action = ObservationSpec.from_space(seen), ActionSpec.from_space(chosen)
    seen.seed(0)
    raw = [seen.sample() for _ in range(4)]
    tables = [flattened(one) for one in raw]
    obs = (
        {key: np.stack([one[key] for one in tables]) for key in tables[0]}
        if isinstance(tables[0], dict)
        else np.stack(tables)
    )
    rng = np.random.default_rng(0)
    taken = np.column_stack(
        [*(rng.integers(size, size=3) for size in action.choices), rng.random((3, action.numbers))]
    )
    taken = taken[:, 0].astype(int) if action.kind == "discrete" else taken
    path = tmp_path_factory.mktemp("spaces") / "a.npz"
    write_demonstrations(path, 2 * [Demonstration(obs, flattened(action.decode(taken)), np.ones(3), True)])
    shown = for_model(read_demonstrations(path), observation, action)
    np.testing.assert_equal(shown.obs[3:], [observation.encode(one) for one in raw[:3]])
    np.testing.assert_allclose(shown.action[3:], taken, atol=1e-6)
    assert shown.lengths.tolist() == [3, 3]


def spoilt(name, place, value):
    def change(arrays):
        arrays[name] = arrays[name].astype(float)
        arrays[name][place] = value

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (spoilt("observations", (7, 1), np.nan), "episode 2, step 1: the observations hold NaN"),
        (spoilt("actions", 5, 2), "episode 1, step 2: the action is none of the task's 2 choices"),
        (spoilt("actions", 0, 0.5), "episode 0, step 0: the action is none"),
        (lambda a: a.update(action_masks=np.arange(18).reshape(9, 2) != 8), "episode 1, step 1: .* illegal"),
        (lambda a: a.update(observations=np.ones((9, 5))), r"episode 0, step 0: .* \(5,\), and .* \(2,\)"),
        (lambda a: a.update(actions=np.ones((9, 2))), "episode 0, step 0: the action should have 1"),
        (lambda a: a.update(actions=np.ones(8)), "8 actions and 9 observations"),
        (lambda a: a.update(action_mask=np.ones((9, 2))), "Did you mean action_masks"),
        (lambda a: a.update(actions=np.array([None] * 9)), "not an .npz of plain arrays"),
        (lambda a: a.update(final_observations=np.ones((2, 2))), "one for each of 3 episodes"),
        (lambda a: a.pop("terminations"), "needs observations, actions, and terminations or truncations"),
        (lambda a: a.update({name: array[:0] for name, array in a.items()}), "no steps"),
    ],
)
def test_a_fault_is_named_before_any_training(change, message, tmp_path):
    arrays = play(Quiz(delay=2), lambda env, obs: 0, 3)
    change(arrays)
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=f"a.npz: .*{message}"):
        train_fn(
            **CLONE | {"env_name": "tests.lessons:Quiz", "demonstrations": tmp_path / "a.npz"},
            log_dir=tmp_path / "run",
        )
    assert not (tmp_path / "run").exists()


def test_a_missing_file_and_a_run_with_nothing_to_do_are_refused():
    with pytest.raises(InputError, match="no such file"):
        read_demonstrations("nowhere.npz")
    with pytest.raises(InputError, match="unless there are demonstrations"):
        Config(interacts_total=0)


def test_a_data_set_of_minari_is_read(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari", reason="needs the minari extra")
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    space = spaces.Dict(place=spaces.Box(0, 9, (1,)))
    ends = {"terminations": [False, True], "truncations": [False, False]}
    episode = EpisodeBuffer(0, None, None, {"place": np.float32([[0], [1], [2]])}, [1, 0], [0.0, 3.0], **ends)
    with pytest.warns(UserWarning):  # It asks for an author and the like.
        minari.create_dataset_from_buffers(
            "walk/by-rule-v0", [episode], action_space=spaces.Discrete(2), observation_space=space
        )
    shown = for_model(
        read_demonstrations("walk/by-rule-v0"),
        ObservationSpec.from_space(space),
        ActionSpec("discrete", (2,)),
    )
    assert shown.obs.tolist() == [[0], [1]] and shown.action.tolist() == [1, 0]
    with pytest.raises(InputError, match="minari download walk/by-rule-v1"):
        read_demonstrations("walk/by-rule-v1")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "episodes_in_one"),
    [
        (CARTPOLE, 1),
        (PROCGEN | {"encoder": "impala-peak", "last_action": True, "num_levels": 3}, 1),
        (CARTPOLE | {"env_name": "tests.envs.toys:robot", "env_kwargs": {"side": 8}, "chans": (4,)}, 1),
        (CARTPOLE | {"env_name": "custom", "vec_env_fn": "tests.lessons:TorchQuiz"}, 1),
        (CARTPOLE | {"env_name": "tests.lessons:Relay"}, 3),
        (CARTPOLE | {"env_name": "tests.games.toys:Riddles", "env_kwargs": {"moves": 4}}, 1),
    ],
)
def test_eval_records_what_it_scores_and_a_run_can_clone_that(task, episodes_in_one, tmp_path, capsys):
    task = task | {"interacts_total": 1, "workers": 1, "quiet": True}
    train_fn(**task, log_dir=tmp_path)
    command = ["eval", str(tmp_path), "--episodes=3", "--max_steps=15", "--deterministic", "--json"]
    assert cli.main([*command, f"--record={tmp_path}/a.npz"]) == 0
    score = json.loads(capsys.readouterr().out)["train"]
    episodes = read_demonstrations(tmp_path / "a.npz")
    assert len(episodes) == 3 * episodes_in_one
    assert np.mean([one.rewards.sum() for one in episodes]) == pytest.approx(score["mean_return"])
    # The recorded policy itself makes no error on them.
    student = Trainer(Config(**task, demonstrations=tmp_path / "a.npz", init_from=tmp_path, clone_updates=1))
    errors = student.cloning._report()
    assert max(value for name, value in errors.items() if "/" in name) < 1e-6
    student.step()


@pytest.mark.slow
def test_a_clone_has_the_normaliser_the_actions_and_the_noise_of_its_episodes(tmp_path, capsys):
    rng = np.random.default_rng(0)
    options = {"view": "offset", "bounds": [10, 30]}
    # The second number's mean lies beyond its bound, so that most of those actions are clipped.
    arrays = play(Quiz(**options), lambda env, obs: rng.normal([15 + 10 * env.cue, 32], 2).clip(10, 30), 400)
    np.savez(tmp_path / "a.npz", **arrays)
    task = {"env_name": "tests.lessons:Quiz", "env_kwargs": options, "normalize_obs": True, "workers": 1}
    only = {
        "demonstrations": tmp_path / "a.npz",
        "clone_updates": 400,
        "interacts_total": 0,
        "hidden_sizes": (96,),
    }
    model = train_fn(**CLONE | task | only, log_dir=tmp_path / "run").model
    assert "cloning, update 400/400 | action error 0.1" in capsys.readouterr().out
    assert model.normalizer.mean.tolist() == pytest.approx([1000.5, 1000.5], abs=0.06)
    means = model(torch.tensor([[1001.0, 1000], [1000, 1001]])).policy[:, :2].detach().numpy()
    assert means[:, 0] == pytest.approx([15, 25], abs=0.4) and (means[:, 1] > 30.5).all()
    assert model.log_std.exp().tolist() == pytest.approx([0.2, 0.1], abs=0.04)
    assert load_policy(tmp_path / "run").steps == 0 and len(rows(tmp_path / "run", "cloning")) == 10
    (tmp_path / "a.npz").unlink()
    assert train_fn(resume=True, log_dir=tmp_path / "run", preset=None, interacts_total=32).stats["Iter"] == 0


@pytest.mark.slow
def test_the_episodes_kept_aside_are_not_learned_from(tmp_path):
    rng = np.random.default_rng(0)
    noise = {"observations": rng.normal(size=(40, 4)), "actions": rng.integers(2, size=40)}
    np.savez(tmp_path / "a.npz", **noise, truncations=np.arange(40) % 20 == 19)
    only = {"demonstrations": tmp_path / "a.npz", "clone_updates": 400, "interacts_total": 0, "workers": 1}
    train_fn(**CLONE | only | {"hidden_sizes": (64, 64), "activation": "relu"}, log_dir=tmp_path / "run")
    last = rows(tmp_path / "run", "cloning")[-1]
    assert (
        last["Update"] == "400"
        and float(last["Train/WrongChoices"]) == 0 < float(last["Aside/WrongChoices"]) - 0.2
    )


@pytest.mark.slow
@pytest.mark.parametrize("more", [{"n_epoch_vf": 2}, {"arch": "shared"}, {"objective": "vtrace"}])
def test_only_the_value_learns_during_the_warm_up(more):
    settings = CLONE | {"value_warmup": 2, "normalize_obs": True} | more
    probe = torch.linspace(-0.2, 0.2, 12).view(3, 4)
    outputs = [trained(settings | {"interacts_total": 0}).model(probe)]
    trainer = Trainer(Config(**settings))
    for _ in range(3):
        assert trainer.step()["Opt/entropy"] > 0.3
        outputs.append(trainer.model(probe))
    assert [one.policy.equal(outputs[0].policy) for one in outputs] == [True, True, True, False]
    assert len({one.value[0].item() for one in outputs}) == 4


@pytest.mark.slow
def test_a_stop_while_cloning_resumes_exactly_on_the_same_file(tmp_path):
    arrays = play(Quiz(bounds=[0, 1]), lambda env, obs: np.full(2, env.cue / 2), 9)
    np.savez(tmp_path / "a.npz", **arrays)
    settings = CLONE | {
        "env_name": "tests.lessons:Quiz",
        "env_kwargs": {"bounds": [0, 1]},
        "interacts_total": 0,
    }
    settings |= {"demonstrations": tmp_path / "a.npz"}
    with Trainer(Config(**settings)) as stopped:
        for _ in range(7):
            stopped.advance()
        stopped.save(tmp_path / "run")
    np.savez(tmp_path / "a.npz", **arrays | {"actions": 1 - arrays["actions"]})
    with pytest.raises(InputError, match="from what the run began to clone"):
        train_fn(resume=True, log_dir=tmp_path / "run", preset=None)
    np.savez(tmp_path / "a.npz", **arrays)
    resumed = train_fn(resume=True, log_dir=tmp_path / "run", preset=None)
    assert fingerprint(resumed.model) == fingerprint(trained(settings).model)


def test_without_a_preset_rl_is_gentle_with_a_clone():
    task = {"env_name": "Pendulum-v1", "demonstrations": QUIZ_SHOWN}
    chosen = choose_settings(task, EnvFunctions()).settings
    assert chosen["kl_penalty"] > 0 and chosen["gamma"] > 0.99 and "log_std_init" not in chosen
    assert "kl_penalty" not in choose_settings(task | {"kl_penalty": 0}, EnvFunctions()).settings
