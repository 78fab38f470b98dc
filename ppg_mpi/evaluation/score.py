"""Summarising evaluation episodes, as a Score or as a row of eval.csv."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ppg_mpi.config import Config
from ppg_mpi.envs import normalized_score
from ppg_mpi.envs.scores import has_normalized_score
from ppg_mpi.envs.task import EnvFunctions, Task
from ppg_mpi.envs.wrapper_state import WrapperState
from ppg_mpi.evaluation.episodes import (
    TRAINING_SEED,
    Episode,
    Player,
    held_out_levels,
    means_by_key,
    plan_episodes,
)
from ppg_mpi.models.build import frozen_copy
from ppg_mpi.models.phasic import PhasicValueModel
from ppg_mpi.ops.student import t_95
from ppg_mpi.parallel.world import World


@dataclass(frozen=True)
class Score:
    """Summary statistics of a set of evaluation episodes."""

    episodes: int
    mean_return: float
    # `margin` is half the width of the mean return's 95% interval, or NaN for a single episode.
    margin: float
    normalized_score: float  # `normalized_score` is NaN for a task that defines no normalised score.
    mean_length: float
    cut_off: int  # `cut_off` counts the episodes that had not ended by the step limit.
    # `info` holds the mean over episodes of each entry that `log_info` names.
    info: dict[str, float] = field(default_factory=dict)
    agents: dict[str, float] = field(default_factory=dict)  # `agents` holds each agent's mean return.
    # For a run of several tasks, `tasks` holds each one's Score, and the other fields average over them.
    tasks: dict[str, "Score"] = field(default_factory=dict)

    @classmethod
    def of(cls, episodes: Sequence[Episode], task: Task, log_info: Sequence[str] = ()) -> "Score":
        """Summarise episodes that have been run on `task`, including the `info` entries in `log_info`."""
        whole = cls._of_all(episodes, task, log_info)
        if not task.parts:
            return whole
        tasks = {
            part.name: cls._of_all([one for one in episodes if one.task == part.name], part, log_info)
            for part in task.parts
        }
        return replace(
            whole,
            margin=math.hypot(*(own.margin for own in tasks.values())) / len(tasks),
            normalized_score=statistics.fmean(own.normalized_score for own in tasks.values()),
            tasks=tasks,
        )

    @classmethod
    def _of_all(cls, episodes: Sequence[Episode], task: Task, log_info: Sequence[str]) -> "Score":
        rewards = [episode.reward for episode in episodes]
        mean = statistics.fmean(rewards)
        spread = statistics.stdev(rewards) if len(rewards) > 1 else math.nan
        game, mode = task.procgen or ("", "")
        normalized = normalized_score(game, mode, mean) if has_normalized_score(game, mode) else math.nan
        if entry := task.scoring.score_in_info:
            normalized = statistics.fmean(episode.info.get(entry, math.nan) for episode in episodes)
        cases = task.scoring.cases_in(name for episode in episodes for name in episode.info)
        return cls(
            episodes=len(episodes),
            agents=means_by_key([episode.agents for episode in episodes]),
            mean_return=mean,
            margin=t_95(max(2, len(rewards))) * spread / math.sqrt(len(rewards)),
            normalized_score=normalized,
            mean_length=statistics.fmean(episode.length for episode in episodes),
            cut_off=sum(not episode.finished for episode in episodes),
            info={
                name: statistics.fmean([one.info[name] for one in episodes if name in one.info] or [math.nan])
                for name in (*log_info, *cases)
            },
        )


def held_out_row(
    model: PhasicValueModel,
    config: Config,
    world: World,
    functions: EnvFunctions | None = None,
    wrappers: WrapperState | None = None,
) -> dict[str, float]:
    """Evaluate the model during training, and return a row of eval.csv. Every rank must call this.

    Every call uses the same levels and seeds, so the rows can be compared.
    """
    task = replace(
        Task.of(vars(config), functions), device=str(model.policy_head.weight.device)
    ).for_evaluation()
    # Evaluate a copy of the model, or torch.compile would recompile the trained one for evaluation's shapes.
    player = Player.of(frozen_copy(model), task, config, wrappers)
    plan = plan_episodes(task, held_out_levels(task), config.eval_episodes, TRAINING_SEED)
    score = Score.of(player.play_all(plan, world), task, player.log_info)
    return {
        "Eval/EpRewMean": score.mean_return,
        "Eval/EpRewMargin": score.margin,
        "Eval/NormalizedScore": score.normalized_score,
        "Eval/EpLenMean": score.mean_length,
        "Eval/CutOff": score.cut_off,
        "Eval/UnseenLevels": int(task.has_unseen_levels),
        **{f"Eval/Info/{name}": mean for name, mean in score.info.items()},
        **{f"Eval/Agent/{name}/EpRewMean": mean for name, mean in score.agents.items()},
        **{f"Eval/Task/{name}/EpRewMean": own.mean_return for name, own in score.tasks.items()},
        **{f"Eval/Task/{name}/EpLenMean": own.mean_length for name, own in score.tasks.items()},
    }
