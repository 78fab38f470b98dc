from unittest import mock

import gymnasium
import numpy as np
import pytest

from ppg_mpi.envs import make_envs
from ppg_mpi.envs.atari import with_preprocessing
from ppg_mpi.envs.gym import describe
from ppg_mpi.errors import InputError
from tests.support import run

ale_py = pytest.importorskip("ale_py", reason="needs the atari extra")


def play(envs, actions):
    return [(envs.step(np.array([action])).done[0], envs.observe().sum()) for action in actions]


def test_frames_are_standard_and_episodes_are_restored_without_loading_the_rom():
    envs, twin = (make_envs("ALE/Breakout-v5", 1, seed, atari=True) for seed in (0, 1))
    assert (envs.observe().shape, envs.observe().dtype) == ((1, 84, 84, 4), np.uint8)
    actions = np.random.default_rng(0).integers(4, size=500)
    with mock.patch.object(ale_py.AtariEnv, "load_game", side_effect=AssertionError):
        first = play(envs, actions[:400])
        assert any(done for done, _ in first) and first != play(twin, actions[:400])
        assert twin.load_state_dict(envs.state_dict())
        assert play(envs, actions[400:]) == play(twin, actions[400:])


def test_the_older_ids_are_known_in_a_new_process():
    code = "from ppg_mpi.envs import make_envs; print(make_envs('{}', 1, 0, atari=True).observe().shape)"
    for name in ("PongNoFrameskip-v4", "Pong-v4"):
        assert run(None, "-c", code.format(name)).stdout == "(1, 84, 84, 4)\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frameskip": 4}, "skips 4 frames itself"),
        ({"obs_type": "ram"}, "obs_type=ram"),
        ({"sound_obs": True}, "sound_obs"),
        ({"repeat_action_probability": 1.0}, "below 1"),
        ({"mode": 3}, "cannot be made with these env_kwargs"),
        ({"difficulty": 9}, "cannot be made with these env_kwargs"),
    ],
)
def test_options_that_cannot_work_are_bad_input(options, message):
    with pytest.raises(InputError, match=message):
        make_envs("ALE/Breakout-v5", 1, 0, atari=True, env_kwargs=options)


def test_continuous_actions_play():
    envs = make_envs("ALE/Breakout-v5", 1, 0, atari=True, env_kwargs={"continuous": True})
    fire = [envs.step(np.float32([[0, 0, 1]])).done[0] for _ in range(300)]
    assert envs.action_spec.kind == "box" and any(fire)


def test_another_task_is_refused():
    with pytest.raises(InputError, match=r"CartPole-v1 cannot be made|atari=true needs a game"):
        make_envs("CartPole-v1", 1, 0, atari=True)


@pytest.mark.parametrize("stickiness", [0.0, 0.25])
def test_skipping_the_unused_observations_changes_no_step(stickiness):
    def make():
        options = {"repeat_action_probability": stickiness, "max_num_frames_per_episode": 750}
        return gymnasium.make("ALE/Breakout-v5", frameskip=1, **options)

    fast = with_preprocessing(make)()
    plain = with_preprocessing(lambda: gymnasium.Wrapper(make()))()  # An unknown wrapper sees each frame.
    assert fast.get_wrapper_attr("_skips_observations") and not plain.get_wrapper_attr("_skips_observations")
    # A resume compares this text with the one that the run stored.
    assert describe(fast).endswith(" AtariPreprocessing StickyAction QuickReset")
    random = np.random.default_rng(0)
    endings = set()
    rewards = 0.0
    for seed in range(6):
        np.testing.assert_equal(fast.reset(seed=seed), plain.reset(seed=seed))
        ending = (False, False)
        while not any(ending):
            action = random.integers(4)
            step = fast.step(action)
            np.testing.assert_equal(step, plain.step(action))
            rewards += step[1]
            ending = step[2:4]
        endings.add(ending)
    assert rewards > 0 and endings >= {(True, False), (False, True)}
