"""One policy on four Procgen games against four separate ones, at equal steps a game.

python -m scripts.check_many_tasks FOLDER [--steps 1M] [--ranks 2] [-- more flags of train]

A finished run in FOLDER is only judged again, and an unfinished one goes on. The exit status is 1 if the one
policy has less than 80% of the separate ones' normalised score.
"""

import argparse
import statistics
import sys
from pathlib import Path

from ppg_mpi.config.presets import PRESETS
from ppg_mpi.config.values import read_value
from scripts.trials import evaluate, split_flags, train

GOAL = 0.8
FEWEST_ENVS_PER_GAME = 8


def main() -> int:
    own, more = split_flags(sys.argv[1:])
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--games", nargs="+", default=["bigfish", "coinrun", "fruitbot", "starpilot"])
    parser.add_argument("--held_out", default="bossfight")
    parser.add_argument("--steps", default="1M", help="for each game")
    parser.add_argument("--episodes", default="256", help="of each game, to score a policy")
    parser.add_argument("--ranks", type=int, default=2)
    flags = parser.parse_args(own)
    steps = read_value("--steps", flags.steps, int, ge=1)

    def trained(name: str, games: list[str]) -> Path:
        # The learning rate falls with the steps of each game, as it does in a run on one.
        halved_at = PRESETS["rapid"]["lr_halved_at"] * len(games)
        lengths = f"--interacts_total={steps * len(games)}", f"--lr_halved_at={halved_at}"
        num_envs = max(PRESETS["rapid"]["num_envs"], FEWEST_ENVS_PER_GAME * len(games))
        task = f"--env_name={','.join(games)}", f"--num_envs={num_envs}"
        run = flags.folder / name
        train(run, flags.ranks, "--preset=rapid", "--seed=0", *task, *lengths, *more)
        return run

    episodes = f"--episodes={flags.episodes}"
    listed = ",".join([*flags.games, flags.held_out])
    together = evaluate(trained("together", flags.games), episodes, f"--env_name={listed}")["train"]["tasks"]
    apart = {game: evaluate(trained(game, [game]), episodes)["train"] for game in flags.games}
    for game, score in together.items():
        alone = (
            f"{apart[game]['mean_return']:.2f} +/- {apart[game]['margin']:.2f}"
            if game in apart
            else "held out"
        )
        print(f"{game}: one policy {score['mean_return']:.2f} +/- {score['margin']:.2f}; separate {alone}")
    one, four = (
        statistics.fmean(side[game]["normalized_score"] for game in flags.games) for side in (together, apart)
    )
    is_met = four > 0 and one >= GOAL * four
    print(f"normalised: one {one:.3f}, separate {four:.3f} (goal {GOAL:.0%}): {'ok' if is_met else 'MISSED'}")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
