import array
import enum
import random
from collections import Counter, defaultdict, deque
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ppg_mpi.runs.trees import read_tree, write_tree
from ppg_mpi.state.attributes import Attributes
from ppg_mpi.state.known import Unsavable
from ppg_mpi.state.values import decode, duplicate, encode

KEYS = st.integers() | st.text() | st.tuples(st.integers(), st.booleans()) | st.binary()
VALUES = st.recursive(
    KEYS
    | st.none()
    | st.floats()
    | st.floats(width=32).map(np.float32)
    | st.dictionaries(KEYS, st.integers()).map(Counter),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner)
        | st.dictionaries(KEYS, inner)
        | st.lists(inner).map(lambda items: deque(items, 9))
    ),
    max_leaves=8,
)


@given(VALUES)
def test_a_value_comes_back_from_a_file(tmp_path_factory, value):
    write_tree(path := tmp_path_factory.getbasetemp() / "value.safetensors", encode(value))
    assert repr(decode(read_tree(path))) == repr(value)


def test_generators_go_on_where_they_were():
    def make():
        return [np.random.default_rng(), np.random.RandomState(), random.Random(), torch.Generator()]

    def draw(generators):
        return [one.random() for one in generators[:3]], torch.rand((), generator=generators[3]).item()

    draw(generators := make())
    saved = encode(generators)
    assert draw(decode(saved)) == draw(generators)


class Inner:
    def __init__(self):
        self.level = 0


def watch(owner, **options):
    return Attributes({"owner": owner}, **options)


def test_only_what_changed_is_loaded_and_views_stay_views():
    def make(port):
        data = np.arange(6.0)
        counts = defaultdict(lambda: defaultdict(int))
        return SimpleNamespace(
            port=port, data=data, view=data[:2], window=data[:2], inner=Inner(), counts=counts
        )

    used, new = make(1), make(2)
    watching = watch(used)
    used.view += 1
    used.window, used.inner.level, used.late = used.data[4:], 3, {1, 2}
    used.counts["a"]["b"] += 1
    assert watch(new).load(watching.save()) == []
    assert (new.port, new.inner.level, new.late) == (2, 3, {1, 2})
    assert (new.counts["a"]["b"], new.counts["a"]["c"]) == (1, 0)
    assert (new.data.tolist(), new.window.tolist()) == ([1, 2, 2, 3, 4, 5], [4, 5])
    assert new.view.base is new.data and new.window.base is new.data
    watching.load()
    assert used.inner.level == 0 and not hasattr(used, "late")


class Course:
    def __init__(self):
        self.levels = [{"size": size} for size in range(4)]
        self.level, self.stage, self.rule, self.met = self.levels[0], Inner(), self.easy, [Inner()]

    def easy(self):
        return "easy"

    def hard(self):
        return "hard"


class Later:
    pass


def test_an_attribute_that_moves_on_to_another_object_leaves_the_first_alone():
    used, new = Course(), Course()
    watching, first_stage = watch(used), used.stage
    used.level, used.stage, used.rule = used.levels[2], Later(), used.hard
    used.level["wins"], used.met[0].level = 1, 5
    used.met.append(Inner())
    watch(new).load(watching.save())
    assert new.levels == used.levels and new.level is new.levels[2] and not watching.unsaved
    assert (type(new.stage), new.rule(), new.rule.__self__) == (Later, "hard", new)
    assert [one.level for one in new.met] == [5, 0]
    watching.load()
    assert (used.stage, used.rule(), used.level, len(used.met)) == (first_stage, "easy", {"size": 0}, 1)


class Stage(enum.Enum):
    EASY = 1


@pytest.mark.parametrize(
    "value",
    [
        range(2, 9, 3),
        slice(None, 4),
        1j,
        Fraction(1, 3),
        Path("levels"),
        Stage.EASY,
        frozenset({1}),
        np.array([(1, 2.0)], [("id", "i4"), ("size", "f8")]),
        np.array(["easy", "hard"]),
        np.array([None, [1]], object),
        np.zeros((0, 3)),
        torch.zeros(0),
        torch.ones(2, dtype=torch.bfloat16),
        torch.ones(2, dtype=torch.complex64),
        torch.nn.Parameter(torch.ones(2)),
        torch.nn.BatchNorm1d(2),
        torch.Size([2]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_less_usual_values_come_back_from_a_file(value, tmp_path):
    write_tree(tmp_path / "value", encode(value))
    assert repr(decode(read_tree(tmp_path / "value"))) == repr(value)


def test_a_long_chain_of_objects_comes_back():
    first = last = Inner()
    for _ in range(3000):
        last.following = last = Inner()
    last.following = first
    copy = link = decode(encode(first))
    for count in range(3001):
        assert (link is copy) == (count == 0)
        link = link.following
    assert link is copy


def test_a_duplicate_keeps_its_views_and_shares_what_it_is_told_to():
    data, shared = np.zeros(4), Inner()
    (whole, view, same, native), uncopied = duplicate(
        (data, data[2:], shared, array.array("i", [7])), lambda thing: thing is shared, "cpu"
    )
    view += 1
    assert (whole.tolist(), data.any(), same, native[0], uncopied) == ([0, 0, 1, 1], False, shared, 7, {})


def test_a_load_that_does_not_bring_the_state_back_is_named():
    class Forgetful:
        wins = losses = 0

        def state_dict(self):
            return {"wins": self.wins, "losses": torch.tensor(self.losses)}

        def load_state_dict(self, state):
            self.wins = state["wins"]

    used, new = (SimpleNamespace(score=Forgetful()) for _ in range(2))
    watching, loading = watch(used), watch(new)
    used.score.wins = 1
    assert loading.load(watching.save()) == []
    used.score.losses = 1
    assert loading.load(watching.save()) == ["SimpleNamespace.score (which came back different)"]


def test_an_object_that_holds_something_native_is_left_alone_and_never_made_by_halves():
    used, new = Course(), Course()
    watching, stage = watch(used), new.stage
    used.stage, used.count = Inner(), 1
    used.stage.handle = array.array("i")
    assert watch(new).load(watching.save()) == []
    assert (new.stage, new.count, watching.unsaved) == (stage, 1, ["Course.stage.handle (a array)"])


def test_an_object_that_a_replay_has_made_as_it_was_stays_the_same_object():
    used, new = Course(), Course()
    watching, loading = watch(used), watch(new)
    used.same, used.other = [Inner()], [1]
    same, other = new.same, new.other = [Inner()], [2]
    loading.load(watching.save())
    assert new.same is same and (new.other, other) == ([1], [2])


def test_memory_that_torch_and_numpy_share_is_named():
    watching = watch(used := Course())
    used.array = np.zeros(2)
    used.tensor = torch.from_numpy(used.array)
    watching.save()
    assert sorted(name.split()[0] for name in watching.unsaved) == ["Course.array", "Course.tensor"]


def test_a_quick_save_leaves_out_only_large_values_that_have_never_changed():
    used = SimpleNamespace(data=np.zeros(10**4), table=np.zeros(10**4))
    watching = watch(used)
    used.table += 1
    watching.save()
    saved = watching.save(quick=True)
    assert (saved["skipped"], list(saved["nodes"])) == (["owner/data"], ["owner/table"])


@pytest.mark.parametrize(
    "value",
    [{"function": ["os", "getcwd"]}, {"class": ["pathlib", "Path"]}, {"class": ["ppg_mpi.job.job", "Job"]}],
)
def test_a_checkpoint_cannot_name_code_that_is_not_the_users(value):
    with pytest.raises(Unsavable):
        decode({"value": value, "nodes": {}})
