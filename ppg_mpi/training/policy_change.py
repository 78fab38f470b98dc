"""The policy's entropy and KL for the log of a run with `objective=none`, where no loss computes them."""

import numpy as np

from ppg_mpi.config.setup import Setup
from ppg_mpi.data.randomness import Purpose, seed_globals
from ppg_mpi.data.ring import Ring
from ppg_mpi.envs.spaces import as_array
from ppg_mpi.machine.inference import Inference
from ppg_mpi.models.phasic import required
from ppg_mpi.parallel.moments import Moments, pool
from ppg_mpi.parallel.world import World


def policy_columns(
    setup: Setup, world: World, ring: Ring, inference: Inference, is_kept: bool
) -> dict[str, float]:
    """Return the policy's entropy and approximate KL on the rollout that was last trained on.

    All ranks must call this together, after the iteration's updates.

    Args:
        setup: The run's resolved settings.
        world: The ranks of the job.
        ring: The rank's rollouts.
        inference: Runs the current model.
        is_kept: Whether a user's Phase makes the ring keep that rollout. Only then can the run have been
            resumed since the rollout was trained on, so that only its kept fields exist.
    """
    config = setup.config
    number = ring.trained - 1
    places = np.array([(number, env, 0) for env in range(config.num_envs)])
    parts = []
    for worker in setup.own_workers:
        batch = ring.spans(worker, places, config.nstep)[0] if is_kept else ring.batch_of(number, worker)
        seed_globals(setup.seed, Purpose.OLD_POLICY, "log", worker, number)
        policy = inference.policy(batch)
        log_prob, entropy = inference.model.distribution.log_prob_and_entropy(policy, batch.action)
        log_ratio = log_prob - required(batch.log_prob)
        terms = {"Opt/entropy": entropy, "Opt/approxkl": 0.5 * log_ratio.square()}
        real = ring.notes(number, worker).real
        parts.append({name: Moments.of(as_array(values)[real]) for name, values in terms.items()})
    return {name: float(moments.mean) for name, moments in pool(world, parts).items()}
