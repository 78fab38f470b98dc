"""The baseline: PPG in plain PyTorch, doing its work the way OpenAI's trainer does.

That is: whole minibatches, channels-last, both encoders in every pass, stored frames, the default allocator,
and one float32 Allreduce per update. It runs the standard cycle's sizes, and is a yardstick, not a trainer.
"""

import json
import sys
import time

import numpy as np
import torch
from mpi4py import MPI
from torch.distributions import Categorical, kl_divergence
from torch.nn.utils import parameters_to_vector

from ppg_mpi import ImpalaEncoder, PhasicValueModel
from ppg_mpi.envs import make_envs
from ppg_mpi.ops.gae import gae
from scripts.bench.common import peak_mb

# The arguments, if there are any, are the device and a rank's environments.
DEVICE, ENVIRONMENTS = sys.argv[1:] if __name__ == "__main__" and sys.argv[1:] else ("cpu", "64")
NUM_ENVS = int(ENVIRONMENTS)
NSTEP = 32
AUX_MBSIZE = NUM_ENVS // 2
AUX_EPOCHS = 6


class PlainPPG:
    def __init__(self) -> None:
        torch.manual_seed(0)
        self.model = PhasicValueModel(lambda: ImpalaEncoder(kernel="torch"), 15).to(DEVICE)
        torch.manual_seed(MPI.COMM_WORLD.rank)
        self.envs = make_envs("coinrun", NUM_ENVS, MPI.COMM_WORLD.rank)
        self.policy_adam = torch.optim.Adam(self.model.parameters(), 5e-4)
        self.aux_adam = torch.optim.Adam(self.model.parameters(), 5e-4)

    def update(self, adam: torch.optim.Adam, loss: torch.Tensor) -> None:
        adam.zero_grad()
        loss.backward()
        gradients = [weight.grad for weight in self.model.parameters() if weight.grad is not None]
        flat = parameters_to_vector(gradient.contiguous() for gradient in gradients)
        if MPI.COMM_WORLD.size > 1:
            flat = flat.cpu()
            MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, flat.numpy())
            flat = flat.to(DEVICE).div_(MPI.COMM_WORLD.size)
        for gradient, mean in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
            gradient.copy_(mean.view_as(gradient))
        adam.step()

    @torch.no_grad()
    def play(self) -> list[torch.Tensor]:
        steps = []
        for _ in range(NSTEP):
            obs = torch.tensor(self.envs.observe(), device=DEVICE)
            logits, value, _ = self.model(obs)
            policy = Categorical(logits=logits)
            action = policy.sample()
            reward, done, *_ = self.envs.step(action.cpu().numpy())
            steps.append(
                (
                    obs,
                    action,
                    policy.log_prob(action),
                    value,
                    *(torch.tensor(x, device=DEVICE) for x in (reward, done)),
                )
            )
        obs, action, log_prob, value, reward, done = map(torch.stack, zip(*steps, strict=True))
        last_value = self.model(torch.tensor(self.envs.observe(), device=DEVICE)).value
        advantage = gae(torch.cat([value, last_value[None]]), reward, done, gamma=0.999, lambda_=0.95)
        return [obs, action, log_prob, advantage, value + advantage]

    def policy_iteration(self) -> None:
        rollout = self.play()
        obs, action, old_log_prob, advantage, target = (x.flatten(0, 1) for x in rollout)
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        logits, value, _ = self.model(obs)
        policy = Categorical(logits=logits)
        ratio = (policy.log_prob(action) - old_log_prob).exp()
        gain = torch.minimum(advantage * ratio, advantage * ratio.clamp(0.8, 1.2))
        loss = -gain - 0.01 * policy.entropy() + 0.5 * (value - target) ** 2
        self.update(self.policy_adam, loss.mean())
        self.obs = rollout[0].transpose(0, 1)
        self.target = rollout[-1].T

    def aux_phase(self) -> None:
        with torch.no_grad():
            old = torch.cat([self.model(obs.flatten(0, 1)).policy for obs in self.obs.split(AUX_MBSIZE)])
        old = old.unflatten(0, (NUM_ENVS, NSTEP))
        for _ in range(AUX_EPOCHS):
            for group in np.random.default_rng().permutation(NUM_ENVS).reshape(-1, AUX_MBSIZE):
                obs, target, old_logits = (x[group].flatten(0, 1) for x in (self.obs, self.target, old))
                logits, value, aux_value = self.model(obs)
                distance = kl_divergence(Categorical(logits=old_logits), Categorical(logits=logits))
                loss = distance + 0.5 * (aux_value - target) ** 2 + 0.5 * (value - target) ** 2
                self.update(self.aux_adam, loss.mean())


if __name__ == "__main__":
    torch.set_num_threads(1)
    trainer = PlainPPG()
    trainer.policy_iteration()
    warm_up, cycles = (
        (0, 1) if DEVICE == "cpu" else (1, 4)
    )  # A GPU spends its first cycle on choosing kernels.
    for cycle in range(warm_up + cycles):
        if cycle == warm_up:
            start = time.perf_counter()
        trainer.aux_phase()
        trainer.policy_iteration()
        float(trainer.model.value_head.bias.detach())  # This waits for a GPU.
    speed = cycles * MPI.COMM_WORLD.size * NUM_ENVS * NSTEP / (time.perf_counter() - start)
    peak = MPI.COMM_WORLD.allreduce(peak_mb(), MPI.MAX)
    if MPI.COMM_WORLD.rank == 0:
        print(json.dumps({"speed": speed, "peak_mb": peak}))
