"""Prioritized Level Replay (Jiang et al., arXiv 2010.03934): play again the levels that teach the most.

A level's score is the mean absolute advantage of its last episode. Each worker keeps scores of its own.

    mpirun -np 2 python scripts/examples/plr.py
"""

import torch

from ppg_mpi import Extension, train_fn


class PLR(Extension):
    """For a run with these `num_levels`, from level 0."""

    info_keys = ("level",)

    def __init__(self, model, num_levels=200, temperature=2.0, staleness_share=0.5):
        super().__init__()
        # The paper has 0.1 for both. With that, a short run learns only the few levels that it replays.
        self.temperature = temperature
        self.staleness_share = staleness_share
        self.worker_state = {
            "errors": torch.zeros(num_levels),
            "steps": torch.zeros(num_levels),
            "last_played": torch.zeros(num_levels),  # in episodes; 0 is never
            "episodes": 0,
        }

    def loss(self, model, batch, outputs):
        if batch.phase == "policy":
            levels = batch.info["level"].long().flatten().cpu()
            errors = (batch.target - batch.value).abs().flatten().cpu()
            self.worker_state["errors"].index_add_(0, levels, errors)
            self.worker_state["steps"].index_add_(0, levels, torch.ones_like(errors))
        return {}

    def episode_options(self):
        state = self.worker_state
        seen = state["last_played"] > 0
        chances = self.replay_chances(seen) if torch.rand(()) < seen.float().mean() else (~seen).float()
        level = int(torch.multinomial(chances, 1))
        state["episodes"] += 1
        state["last_played"][level] = state["episodes"]
        # It is scored afresh. Until then it ranks last, so the other environments take other levels.
        state["errors"][level] = state["steps"][level] = 0
        return {"level": level}

    def replay_chances(self, seen):
        state = self.worker_state
        scores = (state["errors"] / state["steps"].clamp(min=1)).masked_fill(~seen, -1)
        rank = scores.argsort(descending=True, stable=True).argsort() + 1.0
        by_score = rank ** (-1 / self.temperature) * seen
        by_age = (state["episodes"] + 1 - state["last_played"]) * seen
        share = self.staleness_share
        return (1 - share) * by_score / by_score.sum() + share * by_age / by_age.sum()


if __name__ == "__main__":
    train_fn("bigfish", preset="rapid", num_levels=200, extension=PLR, eval_every=250_000)
