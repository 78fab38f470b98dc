"""The names of our settings in Stable-Baselines3, CleanRL and rsl_rl, for "Did you mean" suggestions.

A suggestion based on spelling alone would often point to the wrong setting.
"""

from collections.abc import Collection

from ppg_mpi.errors import did_you_mean

# THEIR_NAMES maps each of our settings to its names in other RL libraries. docs/other-libraries.md says which
# values have to be converted.
THEIR_NAMES = {
    "env_name": "env env_id game task",
    "interacts_total": "steps timesteps total_timesteps n_timesteps max_iterations num_iterations",
    "num_envs": "n_envs",
    "nstep": "n_steps num_steps num_steps_per_env",
    "nminibatch": "batch_size minibatch_size num_minibatches num_mini_batches",
    "n_epoch_pi": "epochs n_epochs update_epochs num_learning_epochs e_policy",
    "n_epoch_vf": "e_value",
    "n_pi": "n_iteration",
    "n_aux_epochs": "e_auxiliary",
    "lr": "learning_rate",
    "lr_schedule": "anneal_lr schedule",
    "lambda_": "gae_lambda lam",
    "clip_param": "clip_range clip_coef",
    "clip_value": "clip_range_vf clip_vloss use_clipped_value_loss",
    "entcoef": "ent_coef entropy_coef",
    "vfcoef": "vf_coef value_loss_coef",
    "normalize_advantage": "norm_adv",
    "normalize_obs": "normalize norm_obs obs_normalization empirical_normalization",
    "normalize_reward": "norm_reward",
    "hidden_sizes": "net_arch hidden_dims actor_hidden_dims critic_hidden_dims",
    "activation": "activation_fn",
    "log_std_init": "init_std init_noise_std",
    "frame_stack": "n_stack",
    "tensorboard": "tensorboard_log",
    "wandb": "track wandb_project_name wandb_project",
    "video_every": "capture_video",
    "device": "cuda",
    "label": "exp_name experiment_name run_name",
}
OUR_NAMES = {theirs: ours for ours, names in THEIR_NAMES.items() for theirs in names.split()}
# CONVERSIONS tells a user how to convert the value of another library's setting, where our closest setting
# measures something different.
CONVERSIONS = {
    "batch_size minibatch_size": "It counts the minibatches: workers x num_envs x nstep / their size.",
    "max_iterations num_iterations": "It counts steps: iterations x workers x num_envs x nstep.",
    "n_envs": "It counts the environments of each worker.",
    "init_std init_noise_std": "It is the logarithm.",
    "epochs n_epochs update_epochs num_learning_epochs": "n_epoch_vf counts the value function's epochs.",
}


def suggestion(name: str, known: Collection[str]) -> str:
    """Return a "Did you mean" sentence for an unknown setting or `--flag`, or "" if nothing is similar."""
    prefix = "--" if name.startswith("--") else ""
    theirs = name.removeprefix("--").replace("-", "_").lower()
    ours = prefix + OUR_NAMES.get(theirs, "")
    if ours not in known:
        return did_you_mean(name, known)
    notes = [note for names, note in CONVERSIONS.items() if theirs in names.split()]
    return " ".join([f" Did you mean {ours}?", *notes])
