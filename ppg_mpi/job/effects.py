"""Finding the features that a run lacks. A setting that `needs` such a feature has no effect on the run."""

from ppg_mpi.config import Config
from ppg_mpi.envs import ActionSpec, ObservationSpec
from ppg_mpi.models.build import IMPALA_ENCODERS, encoder_name
from ppg_mpi.training.optimizers import reads_adams_settings

PARTS_IN_WORDS = {
    "impala": "an IMPALA encoder",
    "mlp": "an MLP encoder",
    "recurrent": "a recurrent layer",
    "feedforward": "recurrent=none",
    "continuous": "continuous actions",
    "normalizer": "normalize_obs on vector observations",
    "objective": "an objective other than none",
    "ppo": "objective=ppo",
    "vtrace": "objective=vtrace",
    "replay": "replay_rollouts above 0",
    "staleness": "staleness above 0",
    "aux_phase": "an auxiliary phase within the run (n_pi and n_aux_epochs)",
    "reward_scaling": "normalize_reward",
    "advantage_scaling": "normalize_advantage",
    "value_epochs": "n_epoch_vf above 0",
    "adam": "an optimiser that reads it, such as adam",
    "adaptive": "lr_schedule=adaptive",
    "demonstrations": "demonstrations",
    "no_schedule": "lr_schedule=none",
}


def missing_parts(config: Config, observation: ObservationSpec, action: ActionSpec) -> set[str]:
    """Return the features, named as in a setting's `needs`, that a run with these settings and spaces lacks.

    This needs no trainer, so a sweep or search can call it before any run has started.
    """
    encoder = encoder_name(config, observation)
    parts = {
        "impala": encoder in IMPALA_ENCODERS,
        "mlp": encoder == "mlp" or observation.kind == "named",
        "recurrent": config.recurrent != "none",
        "feedforward": config.recurrent == "none",
        "continuous": action.numbers > 0,
        "normalizer": config.normalize_obs and observation.vector_size > 0,
        "vtrace": config.objective == "vtrace",
        "replay": config.replay_rollouts > 0,
        "staleness": config.staleness > 0,
        "aux_phase": config.has_aux_phase,
        "reward_scaling": config.normalize_reward,
        "advantage_scaling": config.normalize_advantage,
        "value_epochs": config.n_epoch_vf > 0,
        "adam": reads_adams_settings(config.optimizer),
        "objective": config.objective != "none",
        "demonstrations": config.demonstrations is not None,
        "adaptive": config.adapts_lr,
        "no_schedule": config.lr_schedule is None,
    }
    return {name for name, present in parts.items() if not present}
