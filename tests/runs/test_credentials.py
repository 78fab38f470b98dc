"""Keys and passwords in env_kwargs reach the environment, and no file that a user might share."""

import json
import shutil
from functools import partial
from pathlib import Path

import gymnasium
import pytest

from ppg_mpi import cli, load_policy
from ppg_mpi.envs.credentials import for_a_file, hidden, revealed
from ppg_mpi.errors import InputError
from tests.inline import InlineProcess, start_runs_with
from tests.tasks import CARTPOLE, flags, train_fn

pytestmark = pytest.mark.slow
KEY = "hunter2hunter2"
BRIEF = CARTPOLE | {"interacts_total": 64, "eval_episodes": 1, "env_name": f"{__name__}:Remote"}
given = []


class Remote(gymnasium.Wrapper):
    """It logs in at its first step, so that the key is part of its state."""

    def __init__(self, api_key=None, fail=False, **options):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.api_key, self.fail, self.header = api_key, fail, None
        given.append({"api_key": api_key, **options})

    def step(self, action):
        self.header = self.header or f"Key {self.api_key}"
        assert self.header == f"Key {self.api_key}"
        if self.fail:
            raise ConnectionError(f"{self.api_key} was refused")
        return self.env.step(action)


@pytest.fixture(autouse=True)
def at_home(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    given.clear()


def files_with(text):
    return [str(path) for path in Path().rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_no_file_and_no_output_has_the_key_and_the_run_goes_on(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for kind in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / "home"))
    options = {
        "api_key": KEY,
        "database": f"postgres://me:{KEY}@db/games?sslmode=on&password={KEY}",
        "server": {"name": "visible", "headers": {"X-Auth-Token": KEY}, "credentials": ["me", KEY]},
        "dbPassword": 20270102,
    }
    train_fn(**BRIEF, env_kwargs=options, log_dir="run", snapshot_every=64, eval_every=64, wandb="project")
    assert any(name.endswith(".wandb") for name in files_with("visible"))
    assert files_with(KEY) == []
    assert "20270102" not in Path("run/config.json").read_text()
    for words in (
        ["train", "--resume", "--log_dir=run", "--interacts_total=128", "--wandb=none"],
        ["train", "--config=run/config.json", "--log_dir=again", "--wandb=none"],
        ["eval", "run"],
        ["eval", shutil.copy("run/best.safetensors", ".")],
    ):
        given.clear()
        assert cli.main(words) == 0
        assert given[-1] == options
    assert files_with(KEY) == []
    assert KEY not in "".join(capsys.readouterr())
    assert {path.stat().st_mode & 0o077 for path in tmp_path.glob("state/ppg_mpi/secrets/*")} == {0}


def test_elsewhere_the_key_is_asked_for_and_may_be_a_new_one(monkeypatch, tmp_path, capsys):
    train_fn(**BRIEF, env_kwargs={"api_key": KEY}, log_dir="run")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "elsewhere"))
    assert load_policy("run").steps == 64
    for words in ["eval", "run"], ["train", "--resume", "--log_dir=run", "--interacts_total=128"]:
        assert cli.main([*words, "--trust"]) == 2
        assert "env_kwargs.api_key is a key or password" in capsys.readouterr().err
        assert cli.main([*words, "--trust", '--env_kwargs={"api_key": "a-renewed-key"}']) == 0
        assert given[-1] == {"api_key": "a-renewed-key"}
        assert "not the task" not in capsys.readouterr().out


def test_each_run_gets_its_own_key_and_only_under_its_name(capsys):
    for folder in ("first", "second"):
        train_fn(**BRIEF, env_kwargs={"api_key": f"{folder}-key"}, log_dir=folder)
    assert cli.main(["eval", "first"]) == 0
    assert given[-1] == {"api_key": "first-key"}
    reference = json.loads(Path("first/config.json").read_text())["env_kwargs"]["api_key"]
    with pytest.raises(InputError, match=r"env_kwargs\.greeting is a key"):
        train_fn(**BRIEF, env_kwargs={"greeting": reference}, log_dir=None)


def test_hidden_text_in_a_received_run_needs_trust_like_any_other(capsys):
    train_fn(**BRIEF, env_kwargs={"credentials": "mine.pickle"}, log_dir="run")
    settings = json.loads(Path("run/config.json").read_text())
    Path("run/config.json").write_text(
        json.dumps(settings | {"env_kwargs": {"credentials": "theirs.pickle"}})
    )
    assert cli.main(["eval", "run"]) == 2
    assert "add --trust" in capsys.readouterr().err


@pytest.mark.parametrize(
    "env_fn",
    [partial(Remote, api_key=KEY), partial(Remote, KEY), lambda: Remote(api_key="hunter2hunter2")],
    ids=["keyword", "positional", "literal"],
)
def test_a_function_does_not_carry_its_key_into_the_files(env_fn):
    for total in (64, 128):
        train_fn(**BRIEF | {"interacts_total": total}, env_fn=env_fn, log_dir="run", resume=True)
    assert files_with(KEY) == []


def test_a_failure_does_not_write_the_key(capsys):
    with pytest.raises(ConnectionError):
        train_fn(**BRIEF, env_kwargs={"api_key": KEY, "fail": True}, log_dir="run")
    assert files_with("was refused") and files_with(KEY) == []
    assert cli.main(["train", *flags(CARTPOLE), f'--env_kwargs={{"api_key": "{KEY}"}}']) == 2
    assert KEY not in capsys.readouterr().err


def test_a_search_writes_no_key_and_its_best_settings_still_train(monkeypatch):
    start_runs_with(InlineProcess, monkeypatch)
    words = [*flags(BRIEF), f'--env_kwargs={{"api_key": "{KEY}"}}', "--jobs=1"]
    search = ["--over=lr=0.1,0.2", "--trials=1", "--final_seeds=2", "--column=Opt/entropy"]
    for _ in range(2):
        assert cli.main(["tune", "search", *words, *search]) == 0
    given.clear()
    assert cli.main(["train", "--config=search/best.toml", "--log_dir=best"]) == 0
    assert given[-1] == {"api_key": KEY} and files_with(KEY) == []
    assert cli.main(["sweep", "sweep", *words, f'--over=env_kwargs={{"token": "{KEY}"}}']) == 2
    assert not Path("sweep").exists()


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("url=https://host/?token=a?b=c&size=2", "url=https://host/?token=<secret>&size=2"),
        ("host=db password='two words' user=me", "host=db password='<secret>' user=me"),
        ("redis://:p@ss@host:6379/0", "redis://:<secret>@host:6379/0"),
        ("https://host/?api_key=sk-Abc0123456789abcdef", "https://host/?api_key=<secret>"),
        ("--header Bearer abc.def.ghi --fast", "--header Bearer <secret> --fast"),
        ("hf_Abc0123456789abcdef", "<secret>"),
    ],
)
def test_a_secret_within_a_text_is_hidden_and_comes_back(text, shown):
    options = {"server": text}
    stored = for_a_file({"env_kwargs": options})
    assert hidden(options) == hidden(stored["env_kwargs"]) == {"server": shown}
    assert for_a_file(stored) == stored and revealed(stored["env_kwargs"]) == options


def test_ordinary_options_stay_in_the_files():
    options = {
        "obs_key": "camera_0_rgb",
        "key": "red",
        "max_tokens": 5,
        "eos_token": "</s>",
        "token_file": "words.txt",
        "secret_rooms": "many",
        "compass": "north",
        "address": "tcp://simulator:5555/a@b?mode=fast",
    }
    train_fn(**BRIEF, env_kwargs=options, log_dir="run")
    assert load_policy(shutil.copy("run/model.safetensors", ".")).config.env_kwargs == options
