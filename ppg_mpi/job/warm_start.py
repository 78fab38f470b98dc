"""`init_from`: a new run that starts from saved weights."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from ppg_mpi.config import Config
from ppg_mpi.config.files import layered
from ppg_mpi.config.groups.model import SHAPE_SETTINGS
from ppg_mpi.config.values import show
from ppg_mpi.envs.fit import describe_spaces, same_actions, same_observations
from ppg_mpi.errors import InputError
from ppg_mpi.models.build import BUILT_IN_ENCODERS, encoder_name
from ppg_mpi.parallel.world import World
from ppg_mpi.runs import files
from ppg_mpi.runs.migration import older_amp
from ppg_mpi.runs.sources import Source, read_source
from ppg_mpi.training.loop import TrainingLoop


class Origin(NamedTuple):
    """The saved weights that `init_from` names, and the SHA-256 checksum of their file."""

    source: Source
    checksum: str


def read_origin(config: Config, world: World, given: Collection[str]) -> tuple[Config, Origin | None]:
    """Read the weights that `init_from` names. Every rank must call this.

    Only rank 0 reads the file, since it may belong to a run that is still saving.

    Args:
        config: The new run's settings.
        world: The ranks of the job.
        given: The names of the settings that the user gave.

    Returns:
        `config`, adjusted to the model version of the saved weights; and the weights, or None without
        `init_from`.
    """
    origin = None
    with world.sharing_errors():
        if config.init_from and world.rank == 0:
            source = read_source(Path(config.init_from).expanduser())
            origin = Origin(source, files.checksum(source.file, world.heartbeat))
    origin = world.broadcast(origin)
    # Weights from OpenAI's trainer give the same outputs under every `model_version`, so it is not checked.
    if origin is None or origin.source.is_openais:
        return config, origin
    version = origin.source.run.config.model_version
    with world.sharing_errors():
        if "model_version" in given and config.model_version != version:
            raise InputError(f"{origin.source.file} needs model_version={version}. Leave that setting out.")
    theirs = origin.source.run.config
    older = older_amp(theirs, vars(config))
    # Keep `train_mode` off for a custom encoder that was trained without it. A BatchNorm layer that was
    # trained with its initial statistics would give different outputs with batch statistics.
    if not theirs.train_mode and ":" in theirs.encoder and "train_mode" not in given:
        older["train_mode"] = False
    return Config(**layered(vars(config), older, {"model_version": version})), origin


def warm_start(loop: TrainingLoop, origin: Origin, keep_log_std: bool) -> dict[str, Any]:
    """Load the parts of the saved weights that fit the new model. The other parts keep their initial values.

    Args:
        loop: The new run's training loop.
        origin: The saved weights.
        keep_log_std: Whether to load the log standard deviation of continuous actions too.

    Returns:
        A record for run.json: the source file, its steps and checksum, and the parts that were not loaded.
    """
    source, checksum = origin
    ours = loop.model.state_dict()
    differing = {
        name for name in ours if name not in source.weights or source.weights[name].shape != ours[name].shape
    }
    of_actions = {name for name in ours.keys() & source.weights.keys() if name.endswith(".of_last_action")}
    differing -= of_actions
    _require_the_encoder(loop, source, differing | (source.weights.keys() - ours.keys()))
    # `init_from` loads each submodule of the model whole or not at all. A head is not loaded if the encoder
    # or recurrent layer that feeds it is newly initialised.
    made_new = {name.split(".")[0] for name in differing}
    if made_new & {"value_encoder", "value_core"} or (source.run.config.arch == "dual") != (
        loop.config.arch == "dual"
    ):
        made_new.add("value_head")
    if "policy_core" in made_new:
        made_new |= {"policy_head", "value_head", "aux_value_head"}
    if not same_actions(source.action, loop.action_spec, loop.config.model_version):
        made_new |= {"policy_head", *of_actions}
    if "log_std" in ours and ("policy_head" in made_new or not keep_log_std):
        made_new.add("log_std")
    loop.model.load_state_dict(
        {name: source.weights[name] for name in ours if not {name, name.split(".")[0]} & made_new},
        strict=False,
    )
    loop.policy_phase.obs_statistics.adopt(source.normalizer_steps or source.steps)
    if source.wrappers:
        with loop.world.sharing_errors():
            if lacking := loop.adopt_wrappers(source.wrappers):
                raise InputError(
                    f"The policy in {source.file} was trained with the wrapper {lacking[0]}, which this "
                    "run's environment lacks. Add that wrapper."
                )
    return {
        "file": str(source.file.absolute()),
        "steps": source.steps,
        "sha256": checksum,
        "made_new": sorted(made_new),
    }


def _require_the_encoder(loop: TrainingLoop, source: Source, differing: set[str]) -> None:
    """Raise an InputError unless the saved policy's encoder and recurrent layer fit the new model."""
    theirs = source.run.config
    ours = loop.config
    # `stride` and `activation` change what loaded weights compute, even if every shape matches.
    unlike = [name for name in ("stride", "activation") if getattr(theirs, name) != getattr(ours, name)]
    views = theirs.policy_view(source.observation), ours.policy_view(loop.observation_spec)
    if len({tuple(part.name for part in view.spec.parts) for view in views}) > 1:
        unlike.append("critic_obs")
    encoders = {encoder_name(theirs, source.observation), encoder_name(ours, loop.observation_spec)}
    if len(encoders) > 1 and encoders.intersection(BUILT_IN_ENCODERS):
        unlike.append("encoder")
    if not same_observations(
        source.observation, loop.observation_spec, ours.model_version, any_image_size=True
    ):
        unlike.append("observations")
    # If the loaded policy is recurrent, its recurrent layer must fit too, or the policy
    # would behave differently.
    if theirs.recurrent != "none":
        unlike += [name for name in differing if name.startswith("policy_core.")]
    if unlike or any(name.startswith(("policy_encoder.", "normalizer.")) for name in differing):
        flags = [
            f"--{name} {show(getattr(theirs, name))}"
            for name in SHAPE_SETTINGS
            if getattr(theirs, name) != getattr(ours, name)
        ]
        spaces = (
            f"It was trained with {describe_spaces(source.observation, source.action)}, and this task has "
            f"{describe_spaces(loop.observation_spec, loop.action_spec)}"
        )
        fix = f"Add {' '.join(flags)}" if flags else spaces
        raise InputError(f"The encoder or recurrent layer in {source.file} does not fit this run's. {fix}.")
