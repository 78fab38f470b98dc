"""Training on turn-based games, and against snapshots."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import ppg_mpi
from ppg_mpi import Config, Trainer
from ppg_mpi.data.turns import by_seat
from ppg_mpi.envs import Step, make_envs
from ppg_mpi.envs.seats import Seating
from ppg_mpi.envs.task import EnvFunctions
from ppg_mpi.errors import InputError
from ppg_mpi.job.choosing import choose_settings
from ppg_mpi.watch.hints import Evidence, find_hints
from tests.games.toys import Duel, Riddles
from tests.tasks import SCHEDULE, Witness, rows, train_fn, trained

RIDDLES = SCHEDULE | {"env_name": "tests.games.toys:Riddles", "workers": 1, "interacts_total": 64, "n_pi": 0}


@given(st.integers(0, 2**32), st.integers(1, 4), st.integers(1, 12))
def test_a_move_is_credited_with_all_that_happens_until_its_seats_next(seed, seats, length):
    rng = np.random.default_rng(seed)
    movers = rng.integers(seats, size=(length + 1, 3))
    real = rng.random((length, 3)) > 0.1
    paid = rng.integers(-3, 4, (length, 3, seats)).astype(np.float32)
    ended = rng.random(paid.shape) < 0.2
    timed_out = ended & (rng.random(paid.shape) < 0.3)
    extras = {"seat_reward": paid, "seat_terminated": ended & ~timed_out, "seat_truncated": timed_out}
    moves = by_seat(movers, Step(None, None, None, real, **extras))

    for game, order in enumerate(moves.order):
        assert sorted(order) == list(range(length))
        for place, start in enumerate(order):
            seat = movers[start, game]
            time = start
            while time < length and real[time, game] and not ended[time, game, seat]:
                if movers[time + 1, game] == seat:
                    break
                time += 1
            is_known = time < length and real[time, game]
            assert moves.real[game, place] == is_known
            if not is_known:
                continue
            assert moves.reward[game, place] == paid[start : time + 1, game, seat].sum()
            assert moves.truncated[game, place] == timed_out[time, game, seat]
            assert (moves.terminated | moves.truncated)[game, place] == ended[time, game, seat]
            if not ended[time, game, seat]:  # Its seat's next move, or the last observation, must follow it.
                assert [*order, length][place + 1] == time + 1
                assert moves.cut[game, place] == (place + 1 < length and not moves.real[game, place + 1])


@pytest.mark.slow
@pytest.mark.parametrize("times_out", [False, True])
def test_each_seat_has_its_own_trajectory(times_out):
    options = {"moves": 6, "times_out": times_out}
    trainer = trained(RIDDLES | {"nstep": 10, "interacts_total": 1, "env_kwargs": options}, extension=Witness)
    (rollout,) = trainer.extension.rollouts
    cue, seat, move = rollout.obs[..., :3].unbind(2)
    assert move[0].tolist() == [0, 2, 4, 1, 3, 5, 1, 3, 0, 2] and seat.equal(move % 2)
    assert rollout.real[0].tolist() == [True] * 7 + [False, True, True]
    assert rollout.done[0].nonzero().ravel().tolist() == [2, 5, 6, 7]
    assert rollout.next_obs[0, [0, 6, 9], 2].tolist() == [2, 3, 4]
    # The first player is paid on the second's move.
    right = (rollout.action == (cue > 0)).float()
    lead = right[:, :3].sum(1) - right[:, 3:6].sum(1)
    assert lead.any() and rollout.reward[:, 2].equal(lead) and rollout.reward[:, 5].equal(-lead)
    assert rollout.reward.abs().sum() == 2 * lead.abs().sum()
    expected = torch.zeros_like(rollout.value)
    expected[:, 6] = rollout.value[:, 7]
    expected[:, [2, 5]] = rollout.value[:, [2, 5]] * times_out
    assert rollout.timeout_value.equal(expected)
    row = trainer.stats()
    assert (row["EpRewMean"], row["EpLenMean"], row["Agent/first/EpRewMean"]) == (0, 6, lead.mean())


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"nminibatch": 8}, {"opponents": 0.5}])
def test_an_update_repeats_what_each_seat_remembered(more):
    memory = {"recurrent": "gru", "recurrent_size": 8, "lr": 0, "env_kwargs": {"moves": 11}}
    trainer = Trainer(Config(**RIDDLES | memory | more))
    with torch.no_grad():
        trainer.model.policy_head.weight *= 30
    assert max(trainer.step()["Opt/approxkl"] for _ in range(5)) < 1e-10


@pytest.mark.slow
@pytest.mark.parametrize("game", [Riddles, Duel])
def test_snapshots_play_their_share_and_are_not_learned_from(game):
    sizes = {"num_envs": 16, "nstep": 16, "interacts_total": 10**6, "lr": 0, "opponents": 0.6}
    trainer = Trainer(Config(**RIDDLES | sizes), env_fn=game, extension=Witness)
    for favourite in (0, 1):  # The snapshot keeps the first.
        with torch.no_grad():
            trainer.model.policy_head.bias[:2] = 50 * torch.eye(2)[favourite]
        trainer.step()
    first, second = trainer.extension.rollouts
    assert first.real is None and second.action.equal(second.real.long())
    assert (~second.real).float().mean() == pytest.approx(0.3, abs=0.06)
    seat = second.obs[..., 1] if game is Riddles else torch.arange(32)[:, None].expand(-1, 16) % 2
    assert 0.3 < seat[~second.real].float().mean() < 0.7


@pytest.mark.slow
def test_the_progress_line_has_the_scores_of_a_contest(tmp_path, capsys):
    sizes = {"num_envs": 32, "nstep": 16, "interacts_total": 8192, "lr": 0.02}
    train_fn(**RIDDLES | sizes, log_dir=tmp_path)
    assert "| against random +0." in capsys.readouterr().out.splitlines()[-2]
    leads = [float(row["Versus/Random"]) for row in rows(tmp_path)]
    assert np.mean(leads[6:]) == pytest.approx(0.5, abs=0.15)
    assert rows(tmp_path)[-1]["Versus/Snapshots"] and Evidence(tmp_path).log.return_column == "Versus/Random"


@pytest.mark.slow
def test_a_cooperative_game_keeps_its_mean_return():
    row = trained(RIDDLES | {"env_kwargs": {"shared": True}}).stats()
    assert "Versus/Random" not in row and 0.5 < row["EpRewMean"] < 1.5


@pytest.mark.slow
def test_a_failing_table_is_made_anew():
    row = trained(RIDDLES | {"env_kwargs": {"breaks_at": 6}, "env_restarts": 9, "recurrent": "gru"}).stats()
    assert row["Misc/EnvRestarts"] > 0 and row["EpLenMean"] == 2 and math.isfinite(row["Opt/loss_vf"])


@pytest.mark.parametrize(
    ("columns", "hints"),
    [
        ({"Versus/Random": 0.8, "Versus/Snapshots": 0.0, "Opt/entropy": 0.01}, []),
        ({"Versus/Random": 0.0, "Versus/Snapshots": 0.0, "Opt/entropy": 0.01}, ["collapsed policy"]),
        ({"Versus/Random": 0.8, "Versus/Snapshots": -0.3}, ["loses to its past"]),
        ({}, ["zero-sum game"]),
    ],
)
def test_hints_go_by_the_scores(columns, hints, tmp_path):
    lines = [["Iter", "Misc/InteractCount", "EpRewMean", "EpRewRecent", "Agent/a/EpRewMean", *columns]]
    for row in range(60):
        noise = 0.005 * (-1) ** row
        lines.append([row, 1000 * (row + 1), 0, 0, noise, *(value + noise for value in columns.values())])
    (tmp_path / "progress.csv").write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    assert [hint.name for hint in find_hints(Evidence(tmp_path))] == hints


def test_agents_form_sides_by_their_names():
    def sides(*names):
        seating = Seating(make_envs("custom", 1, 0, env_fn=lambda: Duel(names)))
        return seating.sides, seating.side_of_seat.tolist()

    assert sides("red_0", "blue_0", "red_1") == (["red", "blue"], [0, 1, 0])
    assert sides("player_0", "player_1") == (["player_0", "player_1"], [0, 1])


@pytest.mark.parametrize(
    ("settings", "members", "message"),
    [
        ({"env_name": "CartPole-v1", "opponents": 0.5}, None, "opponents needs a game of two players"),
        ({"stop_at_return": 1}, {}, "stop_at_return follows the mean return"),
        ({"env_processes": True}, {}, "env_processes is for single"),
        ({}, {"action_space": lambda _, agent: spaces.Discrete(len(agent))}, "first has the action space"),
    ],
)
def test_what_cannot_work_is_refused(settings, members, message):
    with pytest.raises(InputError, match=message):
        Trainer(
            Config(**RIDDLES | settings), env_fn=None if members is None else type("Odd", (Riddles,), members)
        )


@pytest.mark.slow
def test_a_board_of_pettingzoo_is_a_vector_and_is_restored(tmp_path):
    from pettingzoo.classic.tictactoe.tictactoe import env

    name = "classic/tictactoe-v3"
    envs, other = (make_envs(name, 2, 0) for _ in range(2))
    for _ in range(10):
        envs.step(envs.action_mask().argmax(1))
    assert other.load_state_dict(envs.state_dict()) and other.seats_to_move().tolist() == [1, 1]
    assert other.observe().shape == (2, 27) and (other.observe() == envs.observe()).all()
    run = ppg_mpi.train_fn(name, interacts_total=1, num_envs=2, nstep=16, log_dir=tmp_path)
    assert abs(run.stats["Versus/Random"]) <= 1
    game = env()
    game.reset()
    game.step(4)
    assert ppg_mpi.load_policy(tmp_path).act(game.last()[0]) in {0, 1, 2, 3, 5, 6, 7, 8}


class TestOpenSpiel:
    @pytest.fixture(autouse=True)
    def pyspiel(self):
        return pytest.importorskip("pyspiel", reason="needs the games extra")

    @pytest.mark.parametrize("game", ["leduc_poker(players=3)", "tic_tac_toe", "matrix_rps", "catch"])
    def test_games_pay_their_returns_and_are_restored(self, game):
        envs, other = (make_envs(f"openspiel:{game}", 4, seed) for seed in (0, 1))
        rng = np.random.default_rng(0)
        paid = 0.0
        for time in range(40):
            if time == 11:
                assert other.load_state_dict(envs.state_dict())
            action = (envs.action_mask() * (1 + rng.random(envs.action_mask().shape))).argmax(1)
            step = envs.step(action)
            paid += np.abs(step.seat_reward[step.terminated]).sum()
            assert game == "catch" or not step.seat_reward.sum(1).any()
            if time >= 11:
                np.testing.assert_equal(other.step(action).seat_reward, step.seat_reward)
                np.testing.assert_equal(other.observe(), envs.observe())
        assert paid > 0

    def test_cards_are_dealt_evenly_and_stay_hidden(self):
        obs = make_envs("openspiel:kuhn_poker", 3000, 0).observe()
        assert len(np.unique(obs, axis=0)) == 3
        np.testing.assert_allclose(obs[:, 2:5].mean(0), 1 / 3, atol=0.03)

    def test_the_kind_of_game_chooses_the_settings(self):
        def chosen(game, **given):
            return choose_settings({"env_name": f"openspiel:{game}", **given}, EnvFunctions()).settings

        assert chosen("leduc_poker")["kl_penalty"] > 0 and "kl_penalty" not in chosen("tic_tac_toe")
        assert [chosen("kuhn_poker", interacts_total=total)["num_envs"] for total in ("1M", "16M")] == [
            16,
            256,
        ]
        assert "clip_param" not in chosen("kuhn_poker", kl_penalty=0)

    @pytest.mark.parametrize(
        ("name", "options", "message"),
        [
            ("kuhn_pokr", {}, "Did you mean kuhn_poker"),
            ("kuhn_poker", {"seats": 3}, "Unknown parameter 'seats'"),
            ("kuhn_poker(players=3)", {"players": 2}, "not in both"),
            ("negotiation", {}, "draws its own random numbers"),
            ("mfg_crowd_modelling", {}, "mean-field"),
        ],
    )
    def test_a_game_that_cannot_be_played_is_named(self, name, options, message):
        with pytest.raises(InputError, match=message):
            make_envs(f"openspiel:{name}", 1, 0, env_kwargs=options)

    @pytest.mark.slow
    def test_kuhn_poker_grows_hard_to_exploit(self, pyspiel, tmp_path):
        from scripts.check_self_play import exploitability

        quick = {"workers": 1, "num_envs": 32, "nstep": 16, "kl_ewma_decay": 0.98}
        ppg_mpi.train_fn("openspiel:kuhn_poker", interacts_total=100_000, seed=0, log_dir=tmp_path, **quick)
        policy, game = ppg_mpi.load_policy(tmp_path), pyspiel.load_game("kuhn_poker")
        assert exploitability(policy, game) < 0.1  # A uniform policy has 0.458.
        state = game.new_initial_state().child(0).child(2).child(1)  # The king faces a bet.
        assert policy.act(state, deterministic=True) == 1
