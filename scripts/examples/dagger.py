"""DAgger (Ross et al., arXiv 1011.0686): a student plays, and learns what a teacher would have done there.

The student has 4 hidden units, against its teacher's two layers of 64.

    python scripts/examples/dagger.py
"""

from functools import partial

import torch

from ppg_mpi import Extension, Phase, load_policy, train_fn

STUDENT = {"preset": "control", "objective": "none", "hidden_sizes": (4,), "interacts_total": 40_000}


class DAgger(Extension):
    def __init__(self, model, run):
        super().__init__()
        self.student = model
        self.teacher = load_policy(run).model.requires_grad_(False)

    def phases(self):
        optimizer = torch.optim.Adam(self.student.parameters(), 1e-2)
        # Keeping many iterations is the "aggregation": the student must not forget its earlier mistakes.
        return [Phase("imitate", self.imitation_loss, optimizer, keep=20, updates=32, steps=256)]

    def imitation_loss(self, model, batch):
        advice = self.teacher.run(batch).policy
        return {"kl": model.distribution.kl(advice, model.run(batch).policy).mean()}


if __name__ == "__main__":
    teacher = train_fn("CartPole-v1", preset="control", interacts_total=100_000)
    train_fn("CartPole-v1", **STUDENT, extension=partial(DAgger, run=teacher.log_dir))
