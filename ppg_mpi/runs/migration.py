"""Converts what an earlier release stored to the current format, when it is opened.

Every stored file names its format version. `STEPS`, at the end of this module, lists for each version the
steps that lead to the next one. A reader calls `run`, `weights`, `checkpoint` or `search`, which apply the
steps in order, so the rest of the package knows only the current format. Nothing here writes a file.

Releases 93a49a2 and dd63b8f both wrote format 1, the second with more entries. Release 6f9c331 wrote format
2. Plots read runs without torch, so only the steps that need torch import it.
"""

import copy
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np
from safetensors import SafetensorError, safe_open

from ppg_mpi.config import DEFAULTS, SETTINGS, Config
from ppg_mpi.config.motion_presets import AMP
from ppg_mpi.config.stored import changed_settings
from ppg_mpi.config.values import show
from ppg_mpi.envs import cartpole
from ppg_mpi.envs.identity import Identity, texts_in, without_incidentals
from ppg_mpi.envs.make import FOR_NAMED_TASKS
from ppg_mpi.envs.mimic.sources import is_robot_file
from ppg_mpi.envs.task import UNNAMED, complete_options
from ppg_mpi.errors import InputError

FORMAT_VERSION = 3
# The settings through which a run from an earlier release keeps that release's behaviour.
VERSIONS = ("model_version", "env_version", "train_mode")
Table = dict[str, Any]
# The errors that reading a damaged or missing file may raise.
UNREADABLE = (OSError, SafetensorError, ValueError, LookupError, TypeError)


@dataclass
class Stored:
    """The contents of a stored file, which each migration step changes in place."""

    folder: Path  # The folder of the run whose data is being migrated.
    # The data to migrate: run.json, the header of a weights file, or a checkpoint's shared state.
    record: Table
    # When migrating a checkpoint: the states of this MPI rank's workers.
    workers: dict[int, Table] = field(default_factory=dict)
    weights: Table = field(default_factory=dict)  # When migrating a weights file: its tensors.
    warn: Callable[[str], None] = lambda text: None

    @property
    def settings(self) -> Table:
        """The run's settings, as this file records them."""
        return self.record["settings"]


@dataclass(frozen=True)
class Steps:
    """The steps from one format to the next.

    A file gets the steps for its kind, and then those for its settings.
    """

    run: Sequence[Callable[[Stored], None]] = ()
    weights: Sequence[Callable[[Stored], None]] = ()
    checkpoint: Sequence[Callable[[Stored], None]] = ()
    # Migrations of settings must leave newer settings unchanged, because config.json has no format version.
    # They must also accept missing settings, and the record of `ppg-mpi tune`, which stores every value as
    # the text of its flag.
    settings: Sequence[Callable[[Table], None]] = ()


def check_format(version: object, path: Path) -> None:
    """Raise InputError unless this release can read the format version of the file at `path`."""
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format version {version}, and this ppg_mpi reads 1 to {FORMAT_VERSION}. "
            "Install the release that wrote it, or a later one."
        )


def run(folder: Path, record: Table, config: Table) -> Table:
    """Migrate run.json's `record` and config.json's `config`.

    The result is the record, with the settings under "settings" and an Identity under "task".
    """
    stored = Stored(folder, record | {"settings": config})
    # Assume format 1 if run.json gives none, as when plotting a folder that has only config.json.
    _migrate(stored, record.get("format", 1), lambda steps: steps.run)
    return stored.record


def weights(folder: Path, header: Table, tensors: Table) -> Table:
    """Migrate the header of a weights file. The result has "settings" and "task", as that of `run` does."""
    stored = Stored(folder, header, weights=tensors)
    _migrate(stored, header["format"], lambda steps: steps.weights)
    return stored.record


def checkpoint(folder: Path, state: Table, version: int, warn: Callable[[str], None]) -> Table:
    """Migrate a checkpoint's state, with any number of its workers.

    The shared part gets an Identity as "task".
    """
    stored = Stored(folder, state["shared"], state["workers"], warn=warn)
    _migrate(stored, version, lambda steps: steps.checkpoint)
    return {"shared": stored.record, "workers": stored.workers}


def search(record: Table, definition: dict[str, str]) -> dict[str, str]:
    """Migrate the search definition in a search.json.

    Settings that it predates are taken from `definition`.
    """
    migrated = settings(record["search"], record["format"])
    return definition | {name: show(value) for name, value in migrated.items()}


def settings(stored: Table, version: int = 1) -> Table:
    """Return a migrated copy of settings that stand alone, such as those of a config.json."""
    migrated = copy.deepcopy(stored)
    for number in range(version, FORMAT_VERSION):
        for step in STEPS[number].settings:
            step(migrated)
    return migrated


def _migrate(
    stored: Stored, version: int, kind: Callable[[Steps], Sequence[Callable[[Stored], None]]]
) -> None:
    for number in range(version, FORMAT_VERSION):
        for step in kind(STEPS[number]):
            step(stored)
        for settings_step in STEPS[number].settings:
            settings_step(stored.settings)
    task = stored.record["task"]
    is_partial = task["files"] is None
    stored.record["task"] = PartlyKnownTask(**task | {"files": {}}) if is_partial else Identity(**task)


# Handling of what earlier releases did not record about a run, which can only be inferred from the job that
# resumes it.


class PartlyKnownTask(Identity):
    """The identity of a format 1 task.

    Format 1 has neither checksums of files nor the values bound into a function, and may lack the function's
    name.
    """

    @property
    def function_name(self) -> str:
        """The maker's full name."""
        # Keep the arguments in a functools.partial's name, since format 1 records them nowhere else.
        return self.maker

    def for_comparison_with(self, now: Identity) -> Identity:
        """Fill in whatever the stored run did not record from the current task, `now`."""
        known = Identity(**asdict(self))
        if self.is_function and now.is_function:
            if self.maker not in ("", now.maker):
                return self
            carried = {name: value for name, value in now.arguments.items() if "_fn." in name}
            makes = self.makes if self.maker else ""
            known = replace(now, arguments=self.arguments | carried, makes=makes)
        places = {place for name, value in known.arguments.items() for place, _ in texts_in(value, name)}
        moved = {place: checksum for place, checksum in now.files.items() if place in places}
        makes = without_incidentals(known.makes, now.arguments)
        return replace(known, files=moved | known.with_files().files, makes=makes)


def with_full_names(trained: Table, given: Mapping[str, Any]) -> Table:
    """Return the `trained` settings with the encoder's full name from `given`, if both name the same encoder.

    The first release recorded an encoder that is a partial or a callable object by its class alone.
    """
    name = given.get("encoder")
    if not isinstance(name, str) or "(" not in name:
        return trained
    is_its_class = trained.get("encoder") in ("functools:partial(...)", name.replace("(...)", ""))
    return trained | {"encoder": name} if is_its_class else trained


def as_once_given(trained: Table, given: Mapping[str, Any]) -> Table:
    """Return the `trained` settings as this release would read the flags that started the run.

    A requeued job repeats its original flags, which must not look like a change of settings.
    """
    same = {}
    if given.get("log_std_init") == 0 and trained.get("log_std_init") is None:
        same["log_std_init"] = given["log_std_init"]
    # In earlier releases --extension replaced the preset's AMP extension, whereas now it adds to it.
    if given.get("extension") == f"{AMP},{trained.get('extension')}":
        same["extension"] = given["extension"]
    return trained | same


def older_defaults(trained: Config, given: Table) -> Table:
    """Return an old run's values for the settings that `given` leaves at defaults that have changed."""
    older = {name: value for name in VERSIONS if (value := getattr(trained, name)) != DEFAULTS[name]}
    if given.get("env_name") != trained.env_name:
        return older
    options = given.get("env_kwargs") or {}
    stored = trained.env_kwargs or {}
    defaults: Table = {}
    if trained.model_version == 1:
        defaults = complete_options(trained.env_name, None) or {}
    elif trained.env_version == 1 and trained.env_name == "mimic" and stored["physics"]:
        files = {name: stored[name] for name in ("character", "motion")}
        today = complete_options("mimic", files) or {}
        defaults = {name: today[name] for name in ROBOT_OPTIONS_OF_FORMAT_2}
    left_open = {name: stored[name] for name, value in defaults.items() if options.get(name, value) == value}
    if left_open:
        return older | {"env_kwargs": left_open}
    return older


def older_amp(trained: Config, given: Table) -> Table:
    """Return the extra settings for continuing a format 2 AMP run, whose critic observes AMP's data."""
    was_observed = trained.env_name == "mimic" and (trained.env_kwargs or {})["observe_style"]
    is_amp = given.get("env_name") == "mimic" and (given.get("env_kwargs") or {}).get("style") == "amp"
    if was_observed and is_amp and not given.get("critic_obs"):
        return {"critic_obs": trained.critic_obs, "env_kwargs": {"observe_style": True}}
    return {}


# Migration of settings from format 1 to 2. Settings that an old run lacks get these values, or else their
# defaults.

FORMAT_1_DEFAULTS = {"model_version": 1}
FORMAT_1_MIMIC_OPTIONS = {
    "loop_turns": False,
    "spare_grounded": False,
    "check_keys": False,
    "loop": False,
    "fps": 30,
    "observation": "state",
    "retry_share": 0.0,
    "randomize": 0.0,
    "goal": "none",
    "style": "track",
}


def add_the_model_version(table: Table) -> None:
    """Give a run that predates `model_version` the version 1."""
    table.update(FORMAT_1_DEFAULTS | table)


def add_the_later_mimic_options(table: Table) -> None:
    """Add the mimic options that the run predates, with values that keep its behaviour."""
    if table.get("env_name") == "mimic" and isinstance(table.get("env_kwargs"), dict):
        table["env_kwargs"] = FORMAT_1_MIMIC_OPTIONS | table["env_kwargs"]


# Migration of run.json and weights files from format 1 to 2.


def identify_the_task(stored: Stored) -> None:
    """Build the task's identity from the first job's entry, at most "DESCRIPTION from FUNCTION"."""
    start = (stored.record.get("starts") or [{}])[0]
    makes, _, maker = (start.get("task") or "").rpartition(" from ")
    given_as = "env_name"
    if start.get("env_fn") or stored.settings.get("env_name") == UNNAMED:
        given_as = "vec_env_fn" if _saved_a_vector_environment(stored.folder) else "env_fn"
        if not maker:
            makes = _spaces_of(stored.folder, stored.settings.get("env_name", UNNAMED))
    stored.record["task"] = _partly_known(maker, given_as, makes)


def drop_what_a_function_ignored(stored: Stored) -> None:
    """Reset the settings that format 1 accepted, and ignored, when a function made the environments."""
    given_as = stored.record["task"]["given_as"]
    if given_as != "env_name":
        stored.settings.update(FOR_NAMED_TASKS)
    if given_as == "vec_env_fn":
        stored.settings["env_kwargs"] = None


def note_that_no_evaluator_is_known(stored: Stored) -> None:
    """Add an `eval_env_fn` of None to each job's entry that lacks one."""
    for start in stored.record.get("starts", []):
        start.setdefault("eval_env_fn", None)


def describe_the_model_file(stored: Stored) -> None:
    """Add the settings and step count to the header of model.safetensors, which recorded only the spaces.

    The settings come from the run, and the step count from the checkpoint that has the same weights.
    """
    from ppg_mpi.runs.trees import read_tree

    if "settings" in stored.record:
        return
    if (beside := _run_in(stored.folder)) is None:
        raise InputError(
            f"The weights in {stored.folder} need the config.json and run.json of their run beside them. "
            "Give the run's folder."
        )
    stored.record["settings"] = beside["settings"]
    others = 0
    for file in sorted(stored.folder.glob("checkpoints/[0-9]*[0-9]/shared.safetensors"), reverse=True):
        with suppress(*UNREADABLE):
            shared = read_tree(file)
            theirs = shared["weights"]
            if theirs.keys() == stored.weights.keys() and all(
                tensor.equal(stored.weights[name]) for name, tensor in theirs.items()
            ):
                stored.record["steps"] = int(shared["stats"].get("Misc/InteractCount", 0))
                stored.record["finished"] = bool(shared.get("stopped_under"))
                return
            others += 1
    if others:
        raise InputError(
            f"A file of weights in {stored.folder} does not say what it is, and no checkpoint of the run "
            "there has these weights. Put it in a folder with only its own run's config.json and run.json."
        )
    stored.record["steps"] = None


def take_the_task_from_the_run(stored: Stored) -> None:
    """Take the task from run.json, the only file that recorded whether a function made the environments.

    This is done only if the settings match, since the file may have been copied from another run.
    """
    is_unnamed = stored.settings["env_name"] == UNNAMED
    stored.record["task"] = _partly_known("", "env_fn" if is_unnamed else "env_name", "")
    beside = _run_in(stored.folder)
    if beside is None or not beside["task"].is_function:
        return
    own = DEFAULTS | settings(stored.settings)
    theirs = DEFAULTS | beside["settings"]
    stated = {name: value for name, value in theirs.items() if name in stored.settings and name in SETTINGS}
    same_task = all(own[name] == theirs[name] for name in ("env_name", "action_mask"))
    if same_task and not changed_settings(with_full_names(own, theirs), stated):
        task = beside["task"]
        stored.record["task"] = _partly_known(task.maker, task.given_as, task.makes)


def _partly_known(maker: str, given_as: str, makes: str) -> Table:
    return {"maker": maker, "given_as": given_as, "arguments": {}, "files": None, "makes": makes}


def _run_in(folder: Path) -> Table | None:
    with suppress(*UNREADABLE):
        record = json.loads((folder / "run.json").read_bytes())
        return run(folder, record, json.loads((folder / "config.json").read_bytes()))
    return None


def _header(file: Path, entry: str) -> Table:
    with safe_open(file, "numpy") as opened:
        return json.loads(opened.metadata()[entry])


def _saved_a_vector_environment(folder: Path) -> bool:
    """Whether the checkpoints are of a vector environment, which saved a "seed" and not "seeds"."""
    for file in folder.glob("checkpoints/*/worker-0.safetensors"):
        with suppress(*UNREADABLE):
            return "seed" in _header(file, "tree")["envs"]
    return False


def _spaces_of(folder: Path, env_name: str) -> str:
    """Describe a function's environments by their spaces, which is all that the first release recorded."""
    with suppress(*UNREADABLE):
        header = _header(folder / "model.safetensors", "ppg_mpi")
        shape = json.loads(header["observation"])["shape"]
        sizes = json.loads(header["action"])["sizes"]
        return f"{env_name} with observations {shape} and actions {sizes}"
    return ""


# Migration of checkpoints from format 1 to 2.


def list_the_phases(stored: Stored) -> None:
    """Move the entries of the policy and auxiliary phases, and their learners, into shared tables."""
    shared = stored.record
    policy = shared.pop("policy_phase")
    auxiliary = shared.pop("aux_phase")
    shared["learners"] = policy.pop("learners")
    policy["returns"] = shared.pop("returns")
    policy["obs_moments"] = shared.pop("obs_moments")
    shared["phases"] = {
        "policy": policy | {"due": False, "columns": {}},
        "log": {"due": False, "columns": {}},
    }
    for worker in stored.workers.values():
        worker["metrics"] = {"auxiliary": worker.pop("aux_log")} if auxiliary else {}
    if auxiliary:
        shared["learners"]["auxiliary"] = auxiliary.pop("learner")
        kept = (len(worker["aux_store"]["targets"]) for worker in stored.workers.values())
        shared["phases"]["auxiliary"] = auxiliary | {"due": stored.settings["n_pi"] in kept, "columns": {}}


def add_what_later_features_save(stored: Stored) -> None:
    """Add the entries that format 2 checkpoints have for features which format 1 lacked."""
    shared = stored.record
    shared["schedule"] = {"total": stored.settings["interacts_total"], "cap": None}
    shared.setdefault("stopped_under", None)
    shared.setdefault("extension", None)
    shared["machine"].setdefault("vtrace_kernel", None)
    for learner in shared["learners"].values():
        if "optimizer" in learner:
            learner.update(attributes=None, lost=[])
    for worker in stored.workers.values():
        worker["extension"] = {}
        worker.setdefault("recurrent_state", None)
        count = stored.settings["num_envs"]
        worker["episodes"].setdefault("info", [])
        worker["episodes"].update(returns=np.zeros((count, 32)), counts=np.zeros((2, count), np.int64))


def sum_rewards_when_trained_on(stored: Stored) -> None:
    """Rewind the running discounted return to before the rollouts that are waiting to be trained on.

    Format 1 added a rollout's rewards when it was collected. Now they are added when it is trained on.
    """
    for worker in stored.workers.values():
        running = worker["episodes"]["running"]
        worker["episodes"]["running"] = running[:2]
        worker["running_return"] = running[2] * stored.settings["reward_gamma"]
        if worker["queue"]:
            oldest = worker["queue"][0]
            worker["running_return"] = oldest["running_return"][:, 0] - oldest["reward"][:, 0]


def put_the_rollouts_in_one_store(stored: Stored) -> None:
    """Merge the queue of waiting rollouts and the auxiliary phase's kept rollouts into one store."""
    import torch

    def with_tensors(rollout: Table) -> Table:
        return {
            key: torch.tensor(one) if isinstance(one, np.ndarray) else one for key, one in rollout.items()
        }

    for worker in stored.workers.values():
        waiting = []
        for old in worker.pop("queue"):
            rollout = {name: old[name] for name in ("log_prob", "value", "reward", "done", "timeout_value")}
            rollout["last_obs"] = old["last_obs"][:, None]
            rollout["terminated"] = old["done"] & (old["timeout_value"] == 0)
            waiting.append(with_tensors(old["footage"] | rollout))
        # A run without an auxiliary phase has an empty `aux_store` if from the first release, and none if
        # from the second.
        old = worker.pop("aux_store", {"footage": [], "targets": []})
        kept = []
        for footage, target in zip(old["footage"], old["targets"], strict=True):
            # Fill in `done` with False where it was not saved: only recurrent models read it in the auxiliary
            # phase.
            kept.append(with_tensors({"done": np.zeros(target.shape, bool)} | footage | {"target": target}))
        worker["store"] = {"waiting": waiting, "kept": kept}


def complete_the_environments(stored: Stored) -> None:
    """Add the entries that format 2 expects in environments' states.

    Each kind is recognised by a key of its own.
    """
    for worker in stored.workers.values():
        envs = worker["envs"]
        if "seeds" in envs:  # Only the saved state of Gymnasium environments stepped one by one has "seeds".
            count = len(envs["seeds"])
            envs.update(options=[[None]] * count, carried=[None] * count, attributes=[], unsaved=[], lost=[])
        # Only the mimic task's state has "physics". Format 1 lacked these counters, and a 0 is broadcast to
        # each array.
        elif "physics" in envs:
            envs.update(ticks=0, clips=0, failures=0, error_sums=0)
        # Of the remaining kinds of saved state, only a vector environment's has "checksum".
        elif "checksum" in envs:
            envs.update(attributes=[], unsaved=[])


def replay_the_carts(stored: Stored) -> None:
    """Replay CartPole's saved seeds and actions, to get the cart positions that `CartPoles` saves."""
    table = DEFAULTS | stored.settings
    if stored.record["task"]["given_as"] != "env_name" or table["action_mask"]:
        return
    options = table["env_kwargs"] or {}
    for index, worker in stored.workers.items():
        old = worker["envs"]
        if "seeds" not in old or not cartpole.suits(table["env_name"], options, table["num_envs"]):
            continue
        carts = [_replayed_cart(old, cart) for cart in range(table["num_envs"])]
        if [checksum for _, checksum in carts] != old["checksums"]:
            stored.warn(
                f"The resume is inexact: the carts of worker {index} did not replay as they were saved."
            )
        worker["envs"] = {
            "carts": np.stack([position for position, _ in carts], 1),
            "times": np.array(old["lengths"]),
            "next": np.array(old["seeds"]) + 1,
        }


def _replayed_cart(saved: Table, cart: int) -> tuple[np.ndarray, int]:
    """Replay one cart's episode, and return its state and the checksum of its observations."""
    from gymnasium.envs.classic_control.cartpole import CartPoleEnv

    env = CartPoleEnv()
    checksum = crc32(env.reset(seed=saved["seeds"][cart] % 2**31)[0].tobytes())
    actions = saved["actions"]
    for row in actions[len(actions) - saved["lengths"][cart] :]:
        checksum = crc32(env.step(row[cart].item())[0].tobytes(), checksum)
    return np.array(env.state, np.float64), checksum


# Migration from format 2 to 3.


def mark_a_nameless_partial(table: Table) -> None:
    """Add brackets to the first release's name for any partial, to show that it is not an import path."""
    if table.get("encoder") == "functools:partial":
        table["encoder"] = "functools:partial(...)"


def add_the_statistics_that_came_last(stored: Stored) -> None:
    """Add the statistics that format 1, and the earliest runs of format 2, did not save."""
    stored.record["phases"]["policy"]["returns"].setdefault("progress", 0.0)
    for worker in stored.workers.values():
        worker["episodes"].setdefault("agents", [])
        worker["episodes"].setdefault("logged", [])


def note_that_no_environment_was_restarted(stored: Stored) -> None:
    """Give each worker an empty record of restarts, since format 2 predates `env_restarts`."""
    for worker in stored.workers.values():
        worker["restarts"] = None


def make_the_rollouts_dense(stored: Stored) -> None:
    """Give every rollout a `real` mask and the full length.

    Format 2 stored `real` only if some step was not real, and did not pad a rollout that preemption cut
    short.
    """
    nstep = stored.settings["nstep"]
    has_extension = bool(stored.settings.get("extension"))
    for worker in stored.workers.values():
        store = worker.pop("store")
        worker["rollouts"] = {
            "collected": worker.pop("rollouts_played"),
            "waiting": [_dense(rollout, nstep, has_extension) for rollout in store["waiting"]],
            "kept": [_dense(rollout, nstep, has_extension) for rollout in store["kept"]],
        }


def _dense(old: Table, nstep: int, has_extension: bool) -> Table:
    import torch

    rollout = {name: tensor for name, tensor in old.items() if isinstance(tensor, torch.Tensor)}
    count, length = rollout["action"].shape[:2]
    rollout.setdefault("real", torch.ones(count, length, dtype=torch.bool))
    # Format 1 saved the `done` flags only for recurrent policies, so default to all False.
    done = rollout.setdefault("done", ~torch.ones_like(rollout["real"]))
    # Format 2 padded each environment's final observations to one length, so drop the padding.
    if "final_obs" in rollout:
        rollout["final_obs"] = rollout["final_obs"][
            torch.arange(old["final_obs"].shape[1]) < done.sum(1, True)
        ]
    # The rollout has no `final_obs`, because its environment gave no final observations.
    elif has_extension and "obs" in rollout:
        rollout["final_obs"] = rollout["obs"][done]
    for name in rollout.keys() - {"final_obs", "last_obs", "last_state"} if length < nstep else ():
        tensor = rollout[name]
        filler = rollout["last_obs"] if name == "obs" else torch.full_like(tensor[:, :1], name == "mask")
        missing = (nstep - length) * tensor.shape[1] // length
        rollout[name] = torch.cat([tensor, filler.expand(-1, missing, *tensor.shape[2:])], 1)
    return rollout | {"length": length, "start_states": old.get("start_states")}


def list_the_divisor_as_undivided(stored: Stored) -> None:
    """Record `batch_divisor` among the settings as given, since a requeued job passes it again."""
    if stored.record.get("undivided") and stored.settings["batch_divisor"] > 1:
        stored.record["undivided"]["batch_divisor"] = stored.settings["batch_divisor"]


def drop_the_applied_divisor(table: Table) -> None:
    """Remove `applied_batch_divisor`, the factor of `batch_divisor` that other settings already included."""
    applied = int(table.pop("applied_batch_divisor", 1))
    if applied > 1:
        left = int(table["batch_divisor"]) // applied
        table["batch_divisor"] = str(left) if isinstance(table["batch_divisor"], str) else left


def add_the_env_version(table: Table) -> None:
    """Mark the run as `env_version` 1, in which an unset `action_mask` means off, as the old default did."""
    if "env_version" not in table:
        table["env_version"] = 1
        if table.get("action_mask") in (False, "false"):
            table["action_mask"] = None


def rename_the_amp_extension(table: Table) -> None:
    """Point the AMP extension's name to the module that now defines it."""
    if table.get("extension") == "ppg_mpi.training.amp:AMP":
        table["extension"] = "ppg_mpi.motion.amp:AMP"


def unset_a_zero_log_std_init(table: Table) -> None:
    """Convert a `log_std_init` of 0, which meant the task's default standard deviation, to None."""
    if table.get("log_std_init") in (0, "0.0"):
        table["log_std_init"] = "none" if isinstance(table["log_std_init"], str) else None


def keep_users_modules_in_eval_mode(table: Table) -> None:
    """Turn `train_mode` off for a run with a user's encoder or extension, as it was in format 2."""
    if ":" in table.get("encoder", "") or table.get("extension") not in (None, "none", AMP):
        table.setdefault("train_mode", "false" if isinstance(table.get("lr"), str) else False)


def keep_amps_data_in_the_observation(table: Table) -> None:
    """Keep AMP's data in the observation, because a format 2 critic was trained on it there."""
    if table.get("env_name") != "mimic" or not table.get("env_kwargs"):
        return
    is_text = isinstance(table["env_kwargs"], str)
    options = json.loads(table["env_kwargs"]) if is_text else table["env_kwargs"]
    options = {"observe_style": options.get("style") == "amp"} | options
    table["env_kwargs"] = show(options) if is_text else options


UNUSED_LOCOMOTION_OPTIONS = {"top_speeds": [1.0, 0.5, 1.0], "stance": None, "guide": True, "terrain": 0.0}
# The mimic options in which a format 2 robot run may differ from today's defaults although the user never set
# them.
ROBOT_OPTIONS_OF_FORMAT_2 = (
    "physics",
    "control_hz",
    "physics_hz",
    "friction",
    "self_collision",
    "check_keys",
    "rewards",
)


def keep_robots_simplified(table: Table) -> None:
    """Keep format 2's simulation: 30 actions a second, and simplified physics for robots.

    Robots also get `check_keys` off, since format 2 used a clip's header only if it had the joints' exact
    names, and ignored the clip's comments.
    """
    if table.get("env_name") != "mimic" or not table.get("env_kwargs"):
        return
    is_text = isinstance(table["env_kwargs"], str)
    options = json.loads(table["env_kwargs"]) if is_text else table["env_kwargs"]
    if "physics" not in options:
        options = {"control_hz": 30, "physics": None, "rewards": None} | UNUSED_LOCOMOTION_OPTIONS | options
        if is_robot_file(options.get("character")):
            options.update(physics="simplified", check_keys=False)
    table["env_kwargs"] = show(options) if is_text else options


def copy_amps_data_into_channels(stored: Stored) -> None:
    """Copy AMP's data into channels, from the observation's parts `style`, `example` and `hint`."""
    import torch

    if stored.settings["env_name"] != "mimic" or stored.settings["env_kwargs"]["style"] != "amp":
        return
    columns = _columns_of_parts(stored.folder)
    for worker in stored.workers.values():
        envs = worker["envs"]
        envs["styles"] = envs["observations"][:, columns["style"]]
        envs["hints"] = envs["observations"][:, columns["hint"]]
        for rollout in worker["rollouts"]["waiting"] + worker["rollouts"]["kept"]:
            # A rollout without `last_obs` was kept only for the auxiliary phase, and needs no AMP data.
            if "last_obs" not in rollout:
                continue
            obs = rollout["obs"]
            next_obs = torch.cat([obs[:, 1:], rollout["last_obs"]], 1)
            next_obs[rollout["done"]] = rollout["final_obs"]
            styles = [obs[..., columns["style"]], next_obs[..., columns["style"]]]
            others = [obs[..., columns["example"]], obs[..., columns["hint"]]]
            rollout["channel_values"] = torch.cat(styles + others, -1)


def _columns_of_parts(folder: Path) -> dict[str, slice]:
    """Return each observation part's columns, from model.safetensors, the only file that describes them."""
    file = folder / "model.safetensors"
    try:
        parts = json.loads(_header(file, "ppg_mpi")["observation"])["parts"]
    except UNREADABLE:
        raise InputError(
            f"This run's checkpoint needs {file}, which cannot be read. Restore it from a backup."
        ) from None
    columns = {}
    start = 0
    for part in parts:
        (name,) = part["path"]
        (size,) = part["shape"]
        columns[name] = slice(start, start + size)
        start += size
    return columns


def give_amp_plain_counters(stored: Stored) -> None:
    """Turn AMP's rollout count and its `is_new` flag from buffers into plain attributes.

    Format 2 set `is_new` only at the first rollout, according to whether the policy head's bias was all
    zeros.
    """
    tensors = stored.record["extension"] or {}
    if stored.settings["env_name"] != "mimic" or not {"is_new", "moments"} <= tensors.keys():
        return
    rollouts = int(tensors["moments"][0, 0])
    is_new = bool(tensors.pop("is_new"))
    if rollouts == 0:
        is_new = not stored.record["weights"]["policy_head.bias"].any()
    for worker in stored.workers.values():
        worker["extension"][""]["attributes"].update(rollouts=rollouts, policy_is_new=is_new)


def turn_users_values_into_graphs(stored: Stored) -> None:
    """Convert users' saved values from one tree per attribute to graphs, which can record shared objects."""
    from ppg_mpi.runs.old_attributes import attributes_from, copy_from

    for learner in stored.record["learners"].values():
        if "optimizer" in learner:
            learner["optimizer"] = copy_from(learner["optimizer"])
            parts = {"optimizer": learner["attributes"] or {}}
            learner["attributes"] = attributes_from(parts, lambda _, number: f"#{number - 1}")
    for worker in stored.workers.values():
        _turn_environments_into_graphs(worker["envs"])
        if stored.record["extension"] is not None:
            modules = worker["extension"]
            parts = {f"of {name}": own["attributes"] for name, own in modules.items()}
            worker["extension"] = {
                "attributes": attributes_from(parts, _constant_of_an_extension),
                "lost": [name for own in modules.values() for name in own["lost"]],
            }


def _constant_of_an_extension(owner: str, number: int) -> str:
    """Return the current key of a format 2 constant. The order was module, phases, optimisers, buffers."""
    return f"module {owner.removeprefix('of ')}" if number == 1 else f"#{number - 2}"


def _turn_environments_into_graphs(envs: Table) -> None:
    """Convert the saved attributes of environments from trees to graphs.

    Where format 2 relied on a replay, it left large values out. Loading those attributes must therefore not
    undo what the replay has done.
    """
    from ppg_mpi.runs.old_attributes import attributes_from, copy_from

    def converted(members: list[list[Table]], undo: bool) -> Table:
        parts = {
            f"{at}.{depth}": own for at, layers in enumerate(members) for depth, own in enumerate(layers)
        }
        return attributes_from(parts, _other_layer, undo)

    if "seeds" in envs:
        envs["options"] = [[one and copy_from(one) for one in own] for own in envs["options"]]
        envs["carried"] = [None if own is None else converted([own], undo=True) for own in envs["carried"]]
        envs["attributes"] = [converted([own], undo=False) for own in envs["attributes"]]
        envs["shown"] = None
    elif "simulator" in envs:
        envs["simulator"] = copy_from(envs["simulator"])
        envs["attributes"] = converted(envs["attributes"], undo=True)
        envs["lost"] = []
    # Of the remaining kinds of saved state, only a vector environment's has "attributes".
    elif "attributes" in envs:
        envs["attributes"] = converted(envs["attributes"], undo=False)
        envs["begun_with"] = None


def _other_layer(owner: str, number: int) -> str:
    """Return the current key of a layer's format 2 constant. Those were the other layers, outermost first."""
    member, depth = map(int, owner.split("."))
    return f"{member}.{number - 1 if number <= depth else number}"


def keep_logging_wrapped_rewards(table: Table) -> None:
    """Keep logging the outermost wrapper's rewards, as format 2 did, for tasks that may have wrappers."""
    name = table.get("env_name") or ""
    if name == UNNAMED or (":" in name and not name.startswith("envpool:")):
        table.setdefault("log_wrapped_rewards", True)


def complete_the_machine(stored: Stored) -> None:
    """Fill in the choices of hardware and kernels that the run did not record. None means unknown."""
    unknown = ("threads", "kernel", "vtrace_kernel", "recurrent_kernel", "micro_batch", "compile")
    stored.record["machine"] = dict.fromkeys(unknown) | {"device": "cpu"} | stored.record["machine"]


# The migration steps, by the format version that they start from.
STEPS = {
    1: Steps(
        run=[identify_the_task, drop_what_a_function_ignored, note_that_no_evaluator_is_known],
        weights=[describe_the_model_file, take_the_task_from_the_run, drop_what_a_function_ignored],
        checkpoint=[
            take_the_task_from_the_run,
            drop_what_a_function_ignored,
            list_the_phases,
            add_what_later_features_save,
            sum_rewards_when_trained_on,
            put_the_rollouts_in_one_store,
            complete_the_environments,
            replay_the_carts,
        ],
        settings=[add_the_model_version, add_the_later_mimic_options],
    ),
    2: Steps(
        run=[list_the_divisor_as_undivided],
        checkpoint=[
            add_the_statistics_that_came_last,
            note_that_no_environment_was_restarted,
            make_the_rollouts_dense,
            copy_amps_data_into_channels,
            give_amp_plain_counters,
            turn_users_values_into_graphs,
            complete_the_machine,
        ],
        settings=[
            mark_a_nameless_partial,
            drop_the_applied_divisor,
            add_the_env_version,
            rename_the_amp_extension,
            unset_a_zero_log_std_init,
            keep_users_modules_in_eval_mode,
            keep_amps_data_in_the_observation,
            keep_robots_simplified,
            keep_logging_wrapped_rewards,
        ],
    ),
}
