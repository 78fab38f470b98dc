import csv
import json
import math
from contextlib import closing

import av
import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ppg_mpi import load_policy
from ppg_mpi.cli.eval import main
from ppg_mpi.envs import make_envs
from ppg_mpi.envs.games import LEVEL_COUNT
from ppg_mpi.envs.task import EnvFunctions, Task
from ppg_mpi.errors import InputError, SharedError
from ppg_mpi.evaluation.episodes import Episode, Player, plan_episodes
from ppg_mpi.evaluation.score import Score, held_out_row
from ppg_mpi.evaluation.video import VideoWriter
from ppg_mpi.parallel.world import World
from tests.support import run
from tests.tasks import train_fn

pytestmark = pytest.mark.slow

SHORT = {"num_envs": 2, "nstep": 8, "nminibatch": 1, "interacts_total": 32, "seed": 0, "eval_episodes": 3}
SHORT["threads"] = 1  # a second thread would spin while other tests hold the cores
STARPILOT = {**SHORT, "env_name": "starpilot", "distribution_mode": "easy", "chans": (4, 4), "outsize": 8}


@pytest.fixture(scope="module")
def starpilot(tmp_path_factory):
    folder = tmp_path_factory.mktemp("starpilot")
    return train_fn(log_dir=folder, num_levels=5, start_level=10, eval_every=16, **STARPILOT).log_dir


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    return train_fn("CartPole-v1", log_dir=tmp_path_factory.mktemp("cartpole"), **SHORT).log_dir


def evaluate(capsys, *flags):
    capsys.readouterr()
    assert main(list(map(str, flags))) == 0
    return capsys.readouterr().out


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@given(
    st.sampled_from([1, 7, 200, LEVEL_COUNT - 5]), st.integers(0, 3), st.integers(1, 40), st.integers(0, 9)
)
def test_levels_are_covered_evenly_and_unseen_ones_are_unseen(num_levels, start_level, count, seed):
    task = Task("coinrun", num_levels=num_levels, start_level=start_level)
    for levels, available in ("train", num_levels), ("unseen", LEVEL_COUNT - num_levels):
        chosen, times = np.unique(
            [one.level for one in plan_episodes(task, levels, count, seed)], return_counts=True
        )
        trained_on = (start_level <= chosen) & (chosen < start_level + num_levels)
        assert (trained_on == (levels == "train")).all() and 0 <= chosen[0] <= chosen[-1] < LEVEL_COUNT
        assert len(chosen) == min(count, available) and times.sum() == count and np.ptp(times) <= 1


def test_a_score_by_hand():
    episodes = [Episode("train", 0, 0, *outcome) for outcome in [(5, 1, True), (5, 2, True), (11, 6, False)]]
    score = Score.of(episodes, Task("maze"))
    # A table of Student's t has 4.303 for two degrees of freedom.
    assert score == Score(3, 7.0, pytest.approx(4.303 * 2, abs=1e-3), 0.5, 3.0, 1)
    alone = Score.of(episodes[:1], Task("maze", distribution_mode="memory"))
    assert math.isnan(alone.margin) and math.isnan(alone.normalized_score)


def test_each_episode_is_played_to_its_end_as_a_plain_loop_would(cartpole, capsys):
    report = json.loads(evaluate(capsys, cartpole, "--deterministic", "--episodes", 20, "--json"))
    policy, env, returns = load_policy(cartpole), gymnasium.make("CartPole-v1"), []
    rows = read_csv(cartpole / "eval_episodes.csv")
    for row in rows:
        obs, _ = env.reset(seed=make_envs("CartPole-v1", 1, int(row["seed"])).state_dict()["seeds"][0])
        returns.append(0)
        ended = False
        while not ended:
            obs, reward, terminated, truncated, _ = env.step(policy.act(obs, deterministic=True))
            returns[-1] += reward
            ended = terminated or truncated
    assert [float(row["return"]) for row in rows] == returns and len(rows) == 20 and len(set(returns)) > 1
    assert report["train"]["mean_return"] == pytest.approx(np.mean(returns))
    assert report["unseen"] is report["gap"] is report["train"]["normalized_score"] is None


def test_any_rank_count_gives_the_same_report(starpilot, tmp_path, capsys):
    flags = [starpilot, "--episodes", 17, "--max_steps", 70, "--json", "--csv"]
    alone = evaluate(capsys, *flags, tmp_path / "1.csv")
    command = "import sys; from ppg_mpi.cli import main; sys.exit(main())"
    assert run(2, "-c", command, "eval", *flags, tmp_path / "2.csv").stdout == alone
    rows = read_csv(tmp_path / "1.csv")
    assert rows == read_csv(tmp_path / "2.csv")
    assert {int(row["level"]) for row in rows if row["levels"] == "train"} == set(range(10, 15))
    report = json.loads(alone)
    train, unseen = (np.mean([float(row["return"]) for row in half]) for half in (rows[:17], rows[17:]))
    assert train != unseen
    assert report["gap"]["mean_return"] == pytest.approx(train - unseen)
    assert report["unseen"]["normalized_score"] == pytest.approx((unseen - 2.5) / 61.5)


def test_scores_during_training_leave_the_weights_alone_and_match_the_command(starpilot, tmp_path, capsys):
    train_fn(log_dir=tmp_path, num_levels=5, start_level=10, **STARPILOT)
    assert (tmp_path / "model.safetensors").read_bytes() == (starpilot / "model.safetensors").read_bytes()
    _, last = read_csv(starpilot / "eval.csv")
    unseen = json.loads(evaluate(capsys, starpilot, "--json", "--seed=0"))["unseen"]
    assert float(last["Eval/EpRewMean"]) == unseen["mean_return"]
    assert float(last["Eval/EpLenMean"]) == unseen["mean_length"]


def test_held_out_scores_touch_no_global_state(cartpole):
    policy = load_policy(cartpole)
    torch.set_num_threads(2)
    before = torch.get_rng_state().numpy(), np.random.get_state(), 2
    row = held_out_row(policy.model, policy.config, World())
    np.testing.assert_equal(
        (torch.get_rng_state().numpy(), np.random.get_state(), torch.get_num_threads()), before
    )
    assert row["Eval/EpRewMean"] == row["Eval/EpLenMean"] > 0 and row["Eval/UnseenLevels"] == 0


def test_it_says_when_no_level_is_unseen_and_when_episodes_are_cut_off(tmp_path, capsys):
    train_fn(log_dir=tmp_path, **STARPILOT)
    text = evaluate(capsys, tmp_path, "--max_steps", 5)
    assert "trained on all levels, so none is unseen" in text and "unseen levels" not in text
    assert "3 of the episodes had not ended after 5 steps" in text


def test_an_endless_environment_is_cut_off_and_a_broken_one_is_named(tmp_path):
    def endless():
        return gymnasium.make("Pendulum-v1").unwrapped

    model = train_fn(env_fn=endless, log_dir=tmp_path, **SHORT).model
    task = Task("", functions=EnvFunctions(endless))
    plan = plan_episodes(task, "train", 2, seed=0)
    heartbeats = []
    played = Player(model, task, max_steps=250).play(plan, lambda: heartbeats.append(1))
    assert [(one.length, one.finished) for one in played] == [(250, False)] * 2 and len(heartbeats) >= 250
    broken = Task(
        "", functions=EnvFunctions(lambda: gymnasium.wrappers.TransformReward(endless(), lambda _: math.nan))
    )
    with pytest.raises(SharedError, match="non-finite reward"):
        Player(model, broken, max_steps=2).play_all(plan, World())
    with pytest.raises(InputError, match="--env_name module:function"):
        main([str(tmp_path)])
    assert main([str(tmp_path), "--env_name", "Pendulum-v1", "--episodes", "1"]) == 0


def read_video(path):
    with av.open(str(path)) as file:
        frames = list(file.decode(video=0))
        return np.stack([frame.to_ndarray(format="rgb24") for frame in frames]), frames[-1].time


@pytest.mark.parametrize("kind", ["mp4", "gif"])
def test_a_video_shows_an_unseen_level_at_full_resolution(starpilot, tmp_path, capsys, kind):
    path = tmp_path / f"clip.{kind}"
    evaluate(capsys, starpilot, "--episodes", 2, "--max_steps", 2, "--video", path, "--video_seconds", 0.2)
    frames, last_time = read_video(path)
    assert frames.shape == (3, 512, 512, 3) and last_time == pytest.approx(2 / 15, abs=0.01)
    for frame, row in zip(frames[::2], read_csv(starpilot / "eval_episodes.csv")[2:], strict=True):
        level = {"distribution_mode": "easy", "num_levels": 1, "start_level": int(row["level"])}
        assert (
            np.abs(frame.astype(int) - make_envs("starpilot", 1, 0, render=True, **level).render()).mean() < 4
        )
    assert list(tmp_path.iterdir()) == [path]


def test_a_video_can_show_a_training_level(starpilot, tmp_path, capsys):
    path = tmp_path / "clip.mp4"
    evaluate(capsys, starpilot, "--episodes", 1, "--max_steps", 1, "--video", path, "--video_levels", "train")
    trained_on, unseen = (
        make_envs(
            "starpilot",
            1,
            0,
            distribution_mode="easy",
            num_levels=1,
            start_level=int(row["level"]),
            render=True,
        ).render()
        for row in read_csv(starpilot / "eval_episodes.csv")
    )
    frame = read_video(path)[0][0].astype(int)
    assert np.abs(frame - trained_on).mean() < 4 < np.abs(frame - unseen).mean()


def test_the_video_extra_films_a_classic_task(cartpole, tmp_path, capsys):
    evaluate(capsys, cartpole, "--episodes", 1, "--max_steps", 5, "--video", tmp_path / "clip.mp4")
    frames, _ = read_video(tmp_path / "clip.mp4")
    assert frames.shape == (5, 400, 600, 3) and (frames[0] != frames[-1]).any()


def test_an_mp4_keeps_its_colours_and_takes_odd_sizes(tmp_path):
    colours = np.uint8([[12, 12, 12], [245, 245, 245], [200, 40, 90]])
    with closing(VideoWriter(tmp_path / "odd.mp4", "mp4", (33, 35, 3), 12.5)) as writer:
        for colour in colours:
            writer.add(np.tile(colour, (33, 35, 1)))
    frames, _ = read_video(tmp_path / "odd.mp4")
    assert frames.shape == (3, 34, 36, 3)
    np.testing.assert_allclose(frames[:, 8, 8].astype(int), colours, atol=5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("{run}/nothing", "not a run folder"),
        ("{run}/best.safetensors", "There is no file"),
        ("{run} --episodes 0", "--episodes must be at least 1"),
        ("{run} --seed x", "--seed must be a whole number"),
        ("{run} --determinstic", "Did you mean --deterministic"),
        ("{run} --video clip.avi", "mp4 or .gif"),
        ("{run} --video {run}/nothing/clip.gif", "Cannot write"),
        ("{run} --csv {run}", "Cannot write"),
        ("{run} --csv {run}/progress.csv", "not from an earlier evaluation"),
        ("{run} --env_name Pendulum-v1", r"box actions \[1\] from -2 to 2, but the policy trained with"),
    ],
)
def test_bad_input(cartpole, flags, message):
    with pytest.raises(InputError, match=message):
        main([word.format(run=cartpole) for word in flags.split()])
