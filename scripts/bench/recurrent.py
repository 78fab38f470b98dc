"""Recurrent PPO against sb3-contrib's RecurrentPPO, with the same network, batch and epochs, on 2 cores."""

import json
import sys
import time
from typing import Any

from scripts.bench.common import compare, job, peak_mb, report, training

# On both sides, policy and value each have a 64-unit tanh layer, then an LSTM of 64, then their head.
SETTINGS = {
    "preset": "memory",
    "env_name": "scripts.examples.memory_tasks:cartpole_without_velocities",
    "normalize_obs": False,
    "arch": "dual",
    "recurrent": "lstm",
    "workers": 2,
    "num_envs": 8,
    "nstep": 128,
    "nminibatch": 2,
    "n_epoch_pi": 10,
    "n_epoch_vf": 10,
    "interacts_total": 7 * 2048,
}


def recurrent_ppo(threads: int) -> dict[str, float]:
    import torch
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

    from scripts.examples.memory_tasks import cartpole_without_velocities

    class Layer(BaseFeaturesExtractor):
        def __init__(self, space: Any) -> None:
            super().__init__(space, 64)
            self.linear = torch.nn.Linear(space.shape[0], 64)

        def forward(self, obs: torch.Tensor) -> torch.Tensor:
            return self.linear(obs).tanh()

    torch.set_num_threads(threads)
    network = {
        "features_extractor_class": Layer,
        "share_features_extractor": False,
        "lstm_hidden_size": 64,
        "net_arch": [],
    }
    envs = make_vec_env(cartpole_without_velocities, 16)
    model = RecurrentPPO(
        "MlpLstmPolicy",
        envs,
        2e-3,
        n_steps=128,
        batch_size=1024,
        n_epochs=10,
        policy_kwargs=network,
        device="cpu",
        seed=0,
    )
    model.learn(2048)
    start = time.perf_counter()
    steps = 6 * 2048
    model.learn(steps, reset_num_timesteps=False)
    return {"speed": steps / (time.perf_counter() - start), "peak_mb": peak_mb()}


def measure() -> list[dict[str, Any]]:
    """The row against the faster of its two thread counts."""
    ours = "PPO with an LSTM, 2 ranks"
    theirs = {
        f"RecurrentPPO, {n} thread(s)": lambda n=n: job(1, "-m", "scripts.bench.recurrent", "--theirs", n)
        for n in (1, 2)
    }
    rows = compare({ours: training(2, **SETTINGS, threads=1)} | theirs, [(ours, name, 3) for name in theirs])
    return [min(rows, key=lambda row: row["speedup"])]


if __name__ == "__main__":
    if "--theirs" in sys.argv:
        print(json.dumps(recurrent_ppo(int(sys.argv[-1]))))
    else:
        report(measure)
