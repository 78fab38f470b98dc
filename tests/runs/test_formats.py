"""Folders of released versions open whole. `make check-releases` tries many more, straight from git.

format-1 is CartPole, with every optional part of the state in use. format-1-procgen has the replay store,
EWMA and staleness. format-2 has an extension's phase and attributes, a curriculum, and scaled actions.
`STOPPED` says what the other fixtures hold, most of which are named for the release that wrote them. A
finished.safetensors is where the release that wrote the folder went on to.
"""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch

from ppg_mpi import Config, Extension, Trainer, cli, load_policy
from ppg_mpi.cli.flags import read_flags
from ppg_mpi.config.files import layered
from ppg_mpi.config.invariance import apply_batch_divisor
from ppg_mpi.config.presets import PRESETS
from ppg_mpi.envs.procgen_packages import procgen_package
from ppg_mpi.job.resume import changes_to
from ppg_mpi.runs import migration
from ppg_mpi.runs.checkpoint import read_checkpoint
from ppg_mpi.runs.folder import checkpoints_of, read_run
from ppg_mpi.runs.trees import read_tree
from ppg_mpi.sweeps.search import Goal
from ppg_mpi.sweeps.sweep_plan import plan_runs
from scripts import release
from tests.runs.stored_functions import linear_encoder, short_pendulum
from tests.support import ROOT, run
from tests.tasks import CARTPOLE, PROCGEN, SCHEDULE, STALE_EWMA, outcome, rows, train_fn

pytestmark = pytest.mark.slow

needs_its_package = pytest.mark.skipif(
    procgen_package() != ("procgen-mirror", "0.10.7"), reason="the saved states are procgen-mirror's"
)


def copy(fixture, to):
    return shutil.copytree(ROOT / "tests" / "runs" / fixture, to)


def test_cartpole_resumes_and_plays(tmp_path):
    folder = copy("format-1", tmp_path / "old")
    assert load_policy(folder).act(np.zeros(4, np.float32)) in (0, 1)
    saved = read_flags(["--config", str(folder / "config.json")])
    resumed = train_fn(log_dir=folder, resume=True).model.state_dict()
    fresh = train_fn(**saved | {"log_dir": tmp_path / "new"}).model.state_dict()
    # Not bit for bit: another kind of CPU may have written the fixture.
    torch.testing.assert_close(resumed, fresh, atol=1e-5, rtol=0)
    assert [len(rows(folder, log)) for log in ("progress", "aux_phase")] == [5, 4]


@needs_its_package
def test_procgen_resumes_to_the_recorded_weights(tmp_path):
    folder = copy("format-1-procgen", tmp_path / "old")
    expected = safetensors.torch.load_file(folder / "finished.safetensors")
    assert 0 <= load_policy(folder).act(np.zeros((64, 64, 3), np.uint8)) < 15
    resumed = train_fn(log_dir=folder, resume=True).model.state_dict()
    torch.testing.assert_close(resumed, expected, atol=1e-5, rtol=0)


def test_format_2_resumes_to_the_recorded_weights(tmp_path, capsys):
    folder = copy("format-2", tmp_path / "old")
    assert 10 <= load_policy(folder).act(np.zeros(2, np.float32)).min() <= 30
    resumed = train_fn(log_dir=folder, resume=True, trust=True).model.state_dict()
    torch.testing.assert_close(
        resumed, safetensors.torch.load_file(folder / "finished.safetensors"), atol=1e-4, rtol=0
    )
    assert "inexact" not in capsys.readouterr().err


STOPPED = {
    "93a49a2-control": "no auxiliary phase, and so no log of one",
    "93a49a2-carts": "CartPole saved as seeds and actions; a waiting rollout",
    "93a49a2-functions": "a nameless env_fn and encoder; inside an auxiliary phase",
    "dd63b8f-mimic": "a character from before most of its options",
    "dd63b8f-recurrent": "recurrent states and SOAP; inside an auxiliary phase",
    "dd63b8f-vector": "a vec_env_fn beside env_kwargs that it ignored; RMSprop; snapshots",
    "6f9c331-amp": "the amp preset, with kept rollouts and their final observations",
    "6f9c331-batch-divisor": "batch_divisor=2",
    "6f9c331-phase": "an extension's Phase, and kept rollouts with final observations",
    "6f9c331-preempt": "waiting and kept rollouts that were cut short",
    "6f9c331-stale": "two waiting rollouts, with time limits and recurrent states",
    "6f9c331-vector": "waiting and kept rollouts with a vector environment's reset steps",
    "format-3": "an extension's Phase; waiting and kept rollouts, with time limits",
}
# What a user must give again.
GIVEN = {
    "93a49a2-functions": {"env_fn": short_pendulum, "encoder": partial(linear_encoder, width=3)},
}


@pytest.mark.parametrize("fixture", STOPPED)
def test_a_stopped_run_ends_where_its_release_did(fixture, tmp_path, monkeypatch, capsys):
    if fixture.endswith(("mimic", "amp")):
        pytest.importorskip("mujoco.batch")
    monkeypatch.chdir(folder := copy(fixture, tmp_path / "old"))
    given = GIVEN.get(fixture, {})
    at_the_stop = load_policy(folder, encoder=given.get("encoder"), trust=True).model.state_dict()
    assert cli.main(["plot", str(folder), "--column=Misc/FrameRewMean"]) == 0
    resumed = train_fn(log_dir=folder, resume=True, trust=True, **given).model.state_dict()
    assert "inexact" not in capsys.readouterr().err
    expected = safetensors.torch.load_file("finished.safetensors")
    # Not bit for bit: another kind of CPU may have written the fixture.
    torch.testing.assert_close(resumed, expected, atol=1e-5, rtol=1e-5)
    assert not torch.allclose(at_the_stop["policy_head.weight"], expected["policy_head.weight"], atol=1e-4)


class SameReward(Extension):
    def reward(self, batch):
        return batch.reward


def test_rollouts_that_were_stored_without_an_extensions_reward_keep_their_own():
    """Release dd63b8f stored only one reward for each step."""
    config = Config(**CARTPOLE | STALE_EWMA)
    with Trainer(config, extension=SameReward) as whole, Trainer(config, extension=SameReward) as resumed:
        whole.step()
        state = whole.state_dict()
        for worker in state["workers"].values():
            for rollout in worker["rollouts"]["waiting"]:
                del rollout["extension_reward"]
        resumed.load_state_dict(state)
        for trainer in (whole, resumed):
            for _ in range(3):
                trainer.step()
        torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)


@pytest.fixture
def old_amp(tmp_path, monkeypatch):
    """The settings that began that fixture, with today's preset. The run is in the current folder."""
    pytest.importorskip("mujoco.batch")
    monkeypatch.chdir(copy("6f9c331-amp", tmp_path / "seed=1"))
    cart = {"character": "cart/cart.xml", "motion": "cart/ahead.csv", "fps": 4, "episode_seconds": 0.1}
    sizes = {"num_envs": 2, "nstep": 4, "nminibatch": 2, "hidden_sizes": (4,), "interacts_total": 48}
    return layered(PRESETS["amp"], sizes, {"env_kwargs": cart, "optimizer": "adam", "seed": 1})


def test_an_amp_run_of_format_2_is_played_and_exported_without_trust(old_amp, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    assert cli.main(["eval", ".", "--episodes=1"]) == 0
    pytest.importorskip("onnx")
    assert cli.main(["export", ".", "--out=policy.onnx"]) == 0


def test_todays_amp_preset_goes_on_from_a_run_of_format_2(old_amp, tmp_path):
    """As a warm start, in a Trainer, and in a sweep that has a run still to begin."""
    critic_obs = ("style", "example", "hint")
    simplified = layered(old_amp, {"env_kwargs": {"physics": "simplified"}})
    with Trainer(Config(**simplified, init_from=".")) as trainer:
        assert (trainer.config.critic_obs, trainer.origin["made_new"]) == (critic_obs, [])
    planned = plan_runs(tmp_path, {"seed": ["1", "2"]}, old_amp)
    assert [one.config.critic_obs for one in planned] == [critic_obs] * 2
    with Trainer(Config(**old_amp)) as trainer:
        trainer.resume(".")
        assert (trainer.iteration, trainer.extension.rollouts) == (1, 1)
        # The release read these from the observations.
        batch, _ = trainer.ring.spans(0, np.array([[0, 0, 0], [0, 1, 0]]), 4, with_next=True)
        assert batch.done.any()
        assert batch.channels["style"].equal(
            torch.cat([batch.obs[..., 109:141], batch.next_obs[..., 109:141]], -1)
        )


def test_the_config_json_of_an_earlier_release_is_given_again_in_todays_names():
    amp = read_flags(["--config", str(ROOT / "tests/runs/6f9c331-amp/config.json")])
    assert (amp["extension"], amp["env_kwargs"]["observe_style"]) == ("ppg_mpi.motion.amp:AMP", True)
    file = ROOT / "tests/runs/6f9c331-batch-divisor/config.json"
    stored = json.loads(file.read_text())
    repeat = apply_batch_divisor(Config(**read_flags(["--config", str(file)])))
    assert (repeat.workers, repeat.num_envs, repeat.lr) == (
        stored["workers"],
        stored["num_envs"],
        stored["lr"],
    )


def test_a_divided_run_takes_its_first_flags_or_their_result_and_no_mixture():
    folder = ROOT / "tests/runs/6f9c331-batch-divisor"
    saved = read_run(folder)
    undivided = json.loads((folder / "run.json").read_text())["undivided"]
    assert changes_to(saved, undivided | {"batch_divisor": 2}) == []
    assert changes_to(saved, vars(saved.config)) == []
    assert changes_to(saved, undivided | {"batch_divisor": 4}) == ["batch_divisor (from 2 to 4)"]
    assert len(changes_to(saved, undivided | {"batch_divisor": 1})) == len(undivided)
    assert len(changes_to(saved, vars(saved.config) | {"batch_divisor": 2})) == len(undivided)


def test_a_search_on_the_mimic_task_gets_its_later_options():
    stored = {
        "format": 2,
        "search": {"env_name": "mimic", "env_kwargs": '{"goal": "none", "style": "track"}'},
    }
    later = {"observe_style": False, "control_hz": 30, "physics": None, "rewards": None}
    later |= migration.UNUSED_LOCOMOTION_OPTIONS
    options = json.dumps({"goal": "none", "style": "track"} | later, sort_keys=True)
    assert migration.search(stored, {})["env_kwargs"] == options


def test_old_rollouts_are_distilled_together_with_new_ones_that_have_reset_steps(tmp_path):
    """The release trained on reset steps and today's does not, so the weights are not compared."""
    folder = copy("dd63b8f-resets", tmp_path / "old")
    train_fn(log_dir=folder, resume=True, trust=True)
    assert [len(rows(folder, log)) for log in ("progress", "aux_phase")] == [3, 2]


VARYING = ("stats", "columns", "adam", "optimizer", "metrics", "nodes", "shown")


def entries(tree, path=""):
    """The names in nested tables, apart from those that depend on what was logged, optimised or changed."""
    if not isinstance(tree, dict) or path.endswith(VARYING):
        return set()
    own = {f"{path}/{name}" for name in tree}
    return own.union(*(entries(value, f"{path}/{name}") for name, value in tree.items()))


@pytest.mark.parametrize(
    "fixture", ["format-1", "93a49a2-carts", "dd63b8f-mimic", "dd63b8f-vector", "format-2", "format-3"]
)
def test_a_migrated_checkpoint_has_every_entry_that_is_saved_today(fixture, tmp_path):
    """So no `load_state_dict` needs a fallback."""
    if fixture.endswith("mimic"):
        pytest.importorskip("mujoco.batch")
    folder = copy(fixture, tmp_path / "old")
    migrated = read_checkpoint(checkpoints_of(folder)[-1], [0], pytest.fail)
    train_fn(log_dir=folder, resume=True, trust=True)
    todays = read_checkpoint(checkpoints_of(folder)[-1], [0], pytest.fail)
    missing = entries(todays) - entries(migrated)
    # A setting that came later has its default.
    assert {name for name in missing if not name.startswith("/shared/settings")} == set()


def test_a_snapshot_of_format_1_is_played_on_its_runs_function(tmp_path, capsys):
    snapshot = copy("dd63b8f-vector", tmp_path / "old") / "snapshots" / "000000000016.safetensors"
    assert cli.main(["eval", str(snapshot), "--episodes=2", "--json", "--trust"]) == 0
    assert json.loads(capsys.readouterr().out)["train"]["mean_length"] == 3


def test_the_function_of_a_format_1_run_is_imported_only_on_trust(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    folder = copy("dd63b8f-vector", tmp_path / "old")
    assert cli.main(["eval", str(folder)]) == 2
    with pytest.raises(ValueError, match="add --trust"):
        train_fn(log_dir=folder, resume=True)


def test_carts_that_replay_differently_are_reported(tmp_path):
    folder = copy("93a49a2-carts", tmp_path / "old")
    (checkpoint,) = checkpoints_of(folder)
    worker = read_tree(checkpoint / "worker-0.safetensors")
    worker["envs"]["seeds"][3] += 1
    state = {"shared": read_tree(checkpoint / "shared.safetensors"), "workers": {0: worker}}
    warnings = []
    migration.checkpoint(folder, state, 1, warnings.append)
    assert len(warnings) == 1 and "inexact" in warnings[0]


@pytest.mark.parametrize("fixture", ["format-1", "format-2", *STOPPED])
def test_the_steps_for_settings_leave_their_own_result_alone(fixture):
    """A crash may leave a new config.json beside an old run.json."""
    once = migration.settings(json.loads((ROOT / "tests" / "runs" / fixture / "config.json").read_text()))
    assert migration.settings(once) == once


def test_a_search_that_predates_a_setting_goes_on():
    stored = {"format": 2, "search": {"lr": "0.1"}, "runs": {}}
    assert migration.search(stored, {"lr": "0.2", "later": "1"}) == {
        "lr": "0.1",
        "later": "1",
        "env_version": "1",
    }


def test_the_new_trials_of_an_older_search_keep_its_versions(tmp_path):
    search = {"model_version": "2", "action_mask": "false"}
    (tmp_path / "search.json").write_text(json.dumps({"format": 2, "search": search, "runs": {}}))
    goal = Goal(tmp_path, {}, {"preset": "control"}, 0, 1, 1, 1, "EpRewRecent", False)
    config = goal.plan("trials/0", {}).config
    assert (config.model_version, config.env_version, config.action_mask) == (2, 1, None)


def test_a_plot_migrates_a_run_without_torch():
    code = "import sys; from ppg_mpi import cli; sys.exit(cli.main(sys.argv[1:]) or 'torch' in sys.modules)"
    run(None, "-c", code, "plot", ROOT / "tests/runs/93a49a2-functions", "--column=Misc/FrameRewMean")


# Without its C library, an unpacked release runs on torch. Each is begun, and then continued by both trees.
BEGUN = {
    "pendulum": CARTPOLE
    | STALE_EWMA
    | {"env_name": "Pendulum-v1", "normalize_obs": True, "optimizer": "rmsprop"},
    "procgen": PROCGEN | STALE_EWMA | {"aux_store": "replay"},
}
# Today's defaults would read each of these in another way. The last release is the first that ran them.
STAND_INS = {
    name: SCHEDULE | {"n_pi": 0} | task
    for name, task in {
        "lab": {"vec_env_fn": "stand_ins:Lab", "env_kwargs": {"is_finite_horizon": True, "bound": 100}},
        "rsl_rl": {"vec_env_fn": "stand_ins:WrappedForRslRl", "env_kwargs": {"bound": 0.5}},
        "puffer": {"vec_env_fn": "stand_ins:Puffer"},
        "agents": {"env_name": "stand_ins:Errand", "num_envs": 1},
        "taxi": {"env_name": "Taxi-v4"},
    }.items()
}
BY_THE_RELEASE = """
import json, shutil, sys
from ppg_mpi import Config, train_fn
for name, settings in json.loads(sys.argv[1]).items():
    known = {key: value for key, value in settings.items() if key in Config.__dataclass_fields__}
    train_fn(**known | {"interacts_total": 3 * 64}, log_dir=f"{name}-ours")
    train_fn(log_dir=shutil.copytree(f"{name}-ours", f"{name}-theirs"), resume=True, interacts_total=6 * 64)
"""


@pytest.mark.parametrize("commit", release.RELEASES)
def test_a_release_and_this_tree_continue_its_runs_to_the_same_bits(commit, tmp_path, monkeypatch):
    """Side by side, since bits are promised on one kind of CPU only."""
    source = release.unpack(commit, tmp_path / "source")
    if source is None:
        pytest.skip("needs git's history")
    begun = BEGUN | (STAND_INS if commit == "6f9c331" else {})
    shutil.copy(ROOT / "tests/envs/stand_ins.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    run(None, "-c", BY_THE_RELEASE, json.dumps(begun), cwd=tmp_path, env={"PYTHONPATH": str(source)})
    for name in begun.keys() - BEGUN:
        # A script that makes a Trainer knows only today's defaults.
        with Trainer(Config(**begun[name] | {"interacts_total": 6 * 64})) as trainer:
            trainer.resume(f"{name}-ours")
            while not trainer.finished:
                trainer.step()
        expected = safetensors.torch.load_file(f"{name}-theirs/model.safetensors")
        # Steps that do not count are now weighted by 0, which rounds differently.
        torch.testing.assert_close(trainer.model.state_dict(), expected, atol=1e-6, rtol=0)
    for name in BEGUN:
        train_fn(log_dir=tmp_path / f"{name}-ours", resume=True, interacts_total=6 * 64)
        (our_logs, our_weights), (logs, weights) = (
            outcome(tmp_path / f"{name}-{who}") for who in ("ours", "theirs")
        )
        assert our_weights == weights
        for ours, theirs in zip(our_logs["progress"], logs["progress"], strict=True):
            figures = {name: pytest.approx(float(cell), nan_ok=True) for name, cell in theirs.items()}
            assert {name: float(ours[name]) for name in theirs} == figures
