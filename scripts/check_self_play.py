"""Trains on four of OpenSpiel's games, and judges each policy with OpenSpiel's own tools.

python -m scripts.check_self_play FOLDER [GAME ...] [--seeds 0 1 2] [--ranks 2] [-- more flags of train]

A finished run in FOLDER is only judged again, and an unfinished one goes on. The exit status is 1 if a run
misses its goal.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyspiel
import torch

from ppg_mpi import load_policy
from ppg_mpi.envs.openspiel import observation_of
from scripts.trials import seconds_of, split_flags, train

GAMES_AGAINST_RANDOM = 5000
GAMES_AGAINST_SEARCH = 500
SIMULATIONS = 1000


class Figure(NamedTuple):
    name: str
    value: float
    meets_its_goal: bool


def exploitability(policy: Any, game: Any) -> float:
    """What a best response gains against the policy, as a mean over the seats. It is exact."""
    states = {}
    waiting = [game.new_initial_state()]
    while waiting:
        state = waiting.pop()
        if state.is_player_node():
            states[state.information_state_string()] = state
        waiting += map(state.child, state.legal_actions())
    with torch.no_grad():
        logits = policy.model(torch.tensor(np.array(list(map(observation_of, states.values()))))).policy
    table = {}
    for (key, state), row in zip(states.items(), logits.double(), strict=True):
        legal = state.legal_actions()
        table[key] = list(zip(legal, row[legal].softmax(0).tolist(), strict=True))
    return pyspiel.exploitability(game, table)


def lost_lines(policy: Any, game: Any, opponents_moves: Callable[[Any], list[int]]) -> int:
    """In how many ways an opponent who chooses among those moves can beat the policy's likeliest ones."""

    def count(state: Any, seat: int) -> int:
        if state.is_terminal():
            return int(state.returns()[seat] < 0)
        is_own = state.current_player() == seat
        moves = [int(policy.act(state, deterministic=True))] if is_own else opponents_moves(state)
        return sum(count(state.child(move), seat) for move in moves)

    return sum(count(game.new_initial_state(), seat) for seat in range(2))


def perfect_moves(values: dict[str, float], state: Any) -> list[int]:
    """All that minimax allows. `values` keeps each position's value for the first player."""
    outcomes = {}
    for move in state.legal_actions():
        child = state.child(move)
        if str(child) not in values:
            end = child
            while not end.is_terminal():
                end = end.child(perfect_moves(values, end)[0])
            values[str(child)] = end.returns()[0]
        outcomes[move] = values[str(child)] * (1 if state.current_player() == 0 else -1)
    return [move for move, value in outcomes.items() if value == max(outcomes.values())]


def share_won(policy: Any, game: Any, opponent: Callable[[Any], int], games: int) -> float:
    wins = 0
    for number in range(games):
        seat = number % 2
        state = game.new_initial_state()
        while not state.is_terminal():
            is_own = state.current_player() == seat
            state.apply_action(int(policy.act(state, deterministic=True)) if is_own else opponent(state))
        wins += state.returns()[seat] > 0
    return wins / games


def judge_poker(goal: float, policy: Any, game: Any) -> list[Figure]:
    value = exploitability(policy, game)
    return [Figure(f"exploitability (goal {goal})", value, value <= goal)]


def judge_tic_tac_toe(policy: Any, game: Any) -> list[Figure]:
    to_perfect = lost_lines(policy, game, partial(perfect_moves, {}))
    to_anyone = lost_lines(policy, game, lambda state: state.legal_actions())
    return [
        Figure("lines in which a perfect player wins (goal 0)", to_perfect, to_perfect == 0),
        Figure("lines in which any player wins (no goal)", to_anyone, True),
    ]


def judge_connect_four(policy: Any, game: Any) -> list[Figure]:
    rng = np.random.default_rng(0)
    search = pyspiel.MCTSBot(
        game, pyspiel.RandomRolloutEvaluator(1, 0), 2.0, SIMULATIONS, 1000, True, 0, False
    )
    of_random = share_won(
        policy, game, lambda state: int(rng.choice(state.legal_actions())), GAMES_AGAINST_RANDOM
    )
    of_search = share_won(policy, game, search.step, GAMES_AGAINST_SEARCH)
    return [
        Figure("wins against random play (goal 0.99)", of_random, of_random >= 0.99),
        Figure("wins against tree search (goal above 0.5)", of_search, of_search > 0.5),
    ]


class Trial(NamedTuple):
    judge: Callable[[Any, Any], list[Figure]]
    minutes: int  # that training may take on 2 cores


TRIALS = {
    "kuhn_poker": Trial(partial(judge_poker, 0.03), 10),
    "leduc_poker": Trial(partial(judge_poker, 0.25), 10),
    "tic_tac_toe": Trial(judge_tic_tac_toe, 30),
    "connect_four": Trial(judge_connect_four, 30),
}


def main() -> int:
    own, more = split_flags(sys.argv[1:])
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("games", nargs="*", default=list(TRIALS), help=", ".join(TRIALS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--ranks", type=int, default=2)
    flags = parser.parse_args(own)
    if unknown := set(flags.games) - set(TRIALS):
        parser.error(f"there is no judge for {', '.join(unknown)}")
    torch.set_num_threads(1)
    all_met = True
    for name in flags.games:
        trial = TRIALS[name]
        for seed in flags.seeds:
            run = flags.folder / f"{name}-{seed}"
            train(run, flags.ranks, f"--env_name=openspiel:{name}", f"--seed={seed}", *more)
            policy = load_policy(run)
            minutes = seconds_of(run) / 60
            figures = trial.judge(policy, pyspiel.load_game(name, policy.config.env_kwargs or {}))
            figures.append(Figure(f"minutes (goal {trial.minutes})", minutes, minutes <= trial.minutes))
            for figure in figures:
                verdict = "ok" if figure.meets_its_goal else "MISSED"
                print(
                    f"{run.name}, {policy.steps:,} steps: {figure.name} {figure.value:.3g} {verdict}",
                    flush=True,
                )
                all_met &= figure.meets_its_goal
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
