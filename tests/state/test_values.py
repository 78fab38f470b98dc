import random
from collections import Counter, defaultdict, deque
from types import SimpleNamespace

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from ppg_mpi.runs.trees import read_tree, write_tree
from ppg_mpi.state.attributes import Attributes
from ppg_mpi.state.values import decode, encode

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


def test_only_what_changed_is_loaded_and_views_stay_views():
    def make(port):
        data = np.arange(6.0)
        counts = defaultdict(lambda: defaultdict(int))
        return SimpleNamespace(
            port=port, data=data, view=data[:2], window=data[:2], inner=Inner(), counts=counts
        )

    used, new = make(1), make(2)
    watching = Attributes(used)
    used.view += 1
    used.window, used.inner.level, used.late = used.data[4:], 3, {1, 2}
    used.counts["a"]["b"] += 1
    Attributes(new).load(watching.save())
    assert (new.port, new.inner.level, new.late) == (2, 3, {1, 2})
    assert (new.counts["a"]["b"], new.counts["a"]["c"]) == (1, 0)
    assert (new.data.tolist(), new.window.tolist()) == (
        [1, 2, 2, 3, 4, 5],
        [4, 5],
    ) and new.view.base is new.data
    watching.load({})
    assert used.inner.level == 0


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
    watching, first_stage = Attributes(used), used.stage
    used.level, used.stage, used.rule = used.levels[2], Later(), used.hard
    used.level["wins"], used.met[0].level = 1, 5
    used.met.append(Inner())
    Attributes(new).load(watching.save())
    assert new.levels == used.levels and new.level is new.levels[2] and not watching.unsaved
    assert (type(new.stage), new.rule(), new.rule.__self__) == (Later, "hard", new)
    assert [one.level for one in new.met] == [5, 0]
    watching.load({})
    assert (used.stage, used.rule(), used.level, len(used.met)) == (first_stage, "easy", {"size": 0}, 1)
