"""Records a teacher's episodes, clones them, and goes on with RL.

python -m scripts.check_cloning FOLDER [--teacher RUN] [--seeds 0 1 2] [--steps 300k] [-- more flags of train]

Without a teacher, it trains one on Hopper first. A finished run in FOLDER is only judged again. The exit
status is 1 if a clone has less than 80% of the teacher's return, or RL falls under 70% of the clone's.

During RL, the policy is judged by evaluations. The log's EpRewRecent is shown too, but it covers so few
episodes that chance alone takes it under that limit if the clone sometimes falls.
"""

import argparse
import sys
from pathlib import Path

from ppg_mpi import load_policy
from ppg_mpi.plots.columns import MEAN_RETURN, RECENT_RETURN, read_column
from scripts.trials import evaluate, split_flags, train

RECORDED_EPISODES = 20
OF_THE_TEACHER = 0.8
OF_THE_CLONE = 0.7
STEPS_BETWEEN_EVALUATIONS = 10_000


def main() -> int:
    own, more = split_flags(sys.argv[1:])
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--teacher", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", default="300k", help="of RL")
    parser.add_argument("--episodes", default="32", help="to score a policy")
    parser.add_argument("--ranks", type=int, default=2)
    flags = parser.parse_args(own)
    flags.folder.mkdir(parents=True, exist_ok=True)
    teacher = flags.teacher or flags.folder / "teacher"
    if not flags.teacher:
        train(teacher, flags.ranks, "--env_name=Hopper-v5", "--seed=100")
    recording = flags.folder / "episodes.npz"
    outputs = f"--record={recording}", f"--csv={flags.folder / 'episodes.csv'}"
    shown = evaluate(teacher, f"--episodes={RECORDED_EPISODES}", *outputs)["train"]["mean_return"]
    print(f"teacher: {shown:.0f}")

    all_met = True
    for seed in flags.seeds:
        common = (
            f"--env_name={load_policy(teacher).config.env_name}",
            f"--demonstrations={recording}",
            f"--seed={seed}",
        )
        clone = flags.folder / f"clone-{seed}"
        train(clone, flags.ranks, *common, *more, "--interacts_total=0")
        cloned = evaluate(clone, f"--episodes={flags.episodes}", "--seed=2")["train"]["mean_return"]
        run = flags.folder / f"rl-{seed}"
        evaluations = f"--eval_every={STEPS_BETWEEN_EVALUATIONS}", f"--eval_episodes={flags.episodes}"
        train(run, flags.ranks, *common, *evaluations, *more, f"--interacts_total={flags.steps}")
        returns = read_column(run / "eval.csv", f"Eval/{MEAN_RETURN}").values
        recent = read_column(run / "progress.csv", RECENT_RETURN).values
        is_met = cloned >= OF_THE_TEACHER * shown and returns.min() >= OF_THE_CLONE * cloned
        all_met &= is_met
        print(
            f"seed {seed}: clone {cloned:.0f} ({cloned / shown:.0%} of the teacher); in RL at least "
            f"{returns.min():.0f} ({returns.min() / cloned:.0%} of the clone), "
            f"and at the end {returns[-1]:.0f}: {'ok' if is_met else 'MISSED'}. "
            f"The lowest {RECENT_RETURN} is {recent.min():.0f} ({recent.min() / cloned:.0%}).",
            flush=True,
        )
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
