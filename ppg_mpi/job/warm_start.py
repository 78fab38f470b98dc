"""`init_from`: a new run that starts from saved weights."""

from pathlib import Path
from typing import Any

from ppg_mpi.config.values import show
from ppg_mpi.errors import InputError
from ppg_mpi.runs import files
from ppg_mpi.runs.sources import Source, read_source
from ppg_mpi.training.loop import TrainingLoop

SHAPE_SETTINGS = (
    "encoder",
    "chans",
    "outsize",
    "blocks",
    "stride",
    "hidden_sizes",
    "activation",
    "normalize_obs",
    "recurrent",
    "recurrent_size",
)
ASSUMED_STEPS = 1_000_000  # behind a normaliser whose run's length is unknown


def warm_start(loop: TrainingLoop) -> dict[str, Any]:
    """Load what fits, and return a record of that for run.json. Collective."""
    world, path = loop.world, Path(loop.config.init_from or "").expanduser()
    with world.sharing_errors():
        source = read_source(path) if world.rank == 0 else None
        checksum = source and files.checksum(source.file, world.tick)
    # One rank reads, since the source may be a run that is still saving.
    source, checksum = world.broadcast((source, checksum))
    assert source is not None
    ours = loop.model.state_dict()
    differing = {
        name for name in ours if name not in source.weights or source.weights[name].shape != ours[name].shape
    }
    _require_the_encoder(loop, source, differing | (source.weights.keys() - ours.keys()))
    # A part is taken whole or not at all. A value encoder that is new leaves its head nothing to read.
    made_new = {name.split(".")[0] for name in differing}
    if made_new & {"value_encoder", "value_core"} or (source.run.config.arch == "dual") != (
        loop.config.arch == "dual"
    ):
        made_new.add("value_head")
    if "policy_core" in made_new:
        made_new |= {"policy_head", "value_head", "aux_value_head"}
    loop.model.load_state_dict(
        {name: source.weights[name] for name in ours if name.split(".")[0] not in made_new}, strict=False
    )
    loop.adopt_normalizer(ASSUMED_STEPS if source.steps is None else source.steps)
    return {
        "file": str(source.file.absolute()),
        "steps": source.steps,
        "sha256": checksum,
        "made_new": sorted(made_new),
    }


def _require_the_encoder(loop: TrainingLoop, source: Source, differing: set[str]) -> None:
    theirs, ours = source.run.config, loop.config
    # Neither of these changes a weight's shape for sure, but both change what the weights compute.
    unlike = [name for name in ("stride", "activation") if getattr(theirs, name) != getattr(ours, name)]
    if theirs.recurrent != "none":  # Without its memory it would be another policy.
        unlike += [name for name in differing if name.startswith("policy_core.")]
    if unlike or any(name.startswith(("policy_encoder.", "normalizer.")) for name in differing):
        flags = [
            f"--{name} {show(getattr(theirs, name))}"
            for name in SHAPE_SETTINGS
            if getattr(theirs, name) != getattr(ours, name)
        ]
        fix = (
            f"Add {' '.join(flags)}"
            if flags
            else f"It saw shape {source.observation.shape}, and this task shows {loop.observation_spec.shape}"
        )
        raise InputError(f"The encoder or memory in {source.file} does not fit this run's. {fix}.")
