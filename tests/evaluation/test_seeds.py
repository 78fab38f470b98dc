"""What `eval` of several runs counts as a seed."""

import json
import shutil
from unittest import mock

import pytest

from ppg_mpi import Stop, cli, load_policy
from ppg_mpi.evaluation.episodes import Player
from ppg_mpi.evaluation.score import held_out_row
from ppg_mpi.parallel.world import World
from tests.tasks import CARTPOLE, train_fn

pytestmark = pytest.mark.slow
BRIEF = CARTPOLE | {"interacts_total": 192, "eval_episodes": 2, "snapshot_every": 64, "eval_every": 64}


def ending(error):
    def callback(row):
        raise error

    return callback


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    train_fn(**BRIEF | {"seed": 0}, log_dir=folder / "whole")
    train_fn(**BRIEF | {"seed": 1}, log_dir=folder / "stopped", callback=ending(Stop))
    with pytest.raises(KeyError):
        train_fn(**BRIEF | {"seed": 2}, log_dir=folder / "dead", callback=ending(KeyError))
    shutil.copytree(folder / "whole", folder / "whole-copy")
    (shutil.copytree(folder / "whole", folder / "weightless") / "model.safetensors").unlink()
    (folder / "failed").mkdir()
    (folder / "failed" / "output.log").touch()
    return folder


@pytest.mark.parametrize(
    ("patterns", "rows", "counted"),
    [
        (["stopped", "whole", "dead", "whole-copy"], 4, ["stopped/model", "whole/model"]),
        (
            ["stopped", "whole", "stopped/../whole", "whole/model.safetensors"],
            2,
            ["stopped/model", "whole/model"],
        ),
        (["stopped", "whole/snapshots/*"], 4, ["stopped/model", "whole/snapshots/000000000192"]),
        (["[sd]*/best.safetensors", "whole/best.safetensors"], 3, ["stopped/best", "whole/best"]),
    ],
)
def test_each_finished_run_counts_once(patterns, rows, counted, sweep, capsys):
    capsys.readouterr()
    paths = [str(path) for pattern in patterns for path in sorted(sweep.glob(pattern))]
    assert cli.main(["eval", *paths, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    ((game,),) = (group["games"] for group in report["groups"])
    assert [run["log"] for run in game["runs"]] == [f"{sweep}/{name}.safetensors" for name in counted]
    assert (len(report["runs"]), len(report["notes"])) == (rows, rows - len(counted))


def test_a_run_without_weights_is_named_and_left_out(sweep, capsys):
    assert cli.main(["eval", str(sweep)]) == 0
    table, notes = capsys.readouterr()
    assert all(f"Left out {sweep / name}: " in notes for name in ("weightless", "failed"))
    assert "whole/model.safetensors" in table and "weightless" not in table
    assert cli.main(["eval", str(sweep / "weightless"), str(sweep / "failed")]) == 2


def test_the_best_weights_are_scored_on_other_episodes_than_chose_them(sweep):
    with mock.patch.object(Player, "play_all", autospec=True, side_effect=Player.play_all) as play:
        policy = load_policy(best := sweep / "whole/best.safetensors")
        held_out_row(policy.model, policy.config, World())
        assert cli.main(["eval", str(best)]) == 0
    choosing, scoring = ({episode.seed for episode in call.args[1]} for call in play.call_args_list)
    assert len(choosing | scoring) == 4
