import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from hypothesis import given
from hypothesis import strategies as st

from ppg_mpi.envs import ActionSpec, ObservationSpec
from ppg_mpi.errors import InputError


def byte_box(*shape):
    return spaces.Box(0, 255, shape, np.uint8, seed=0)


vectors = st.recursive(
    st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 3))
    | st.builds(lambda shape: spaces.Box(-1, 1, shape), st.sampled_from([(), (1,), (3,), (2, 3)])),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("abc"), inner, min_size=1).map(spaces.Dict)
    ),
    max_leaves=5,
)


@given(vectors, st.integers(1, 3))
def test_vectors_are_encoded_as_gymnasium_flattens_them(space, count):
    space.seed(0)
    spec = ObservationSpec.from_json(ObservationSpec.from_space(space).to_json())
    assert spec == ObservationSpec.from_space(space)
    raw = [space.sample() for _ in range(count)]
    expected = np.array([gymnasium.spaces.flatten(space, one) for one in raw], np.float32)
    assert (spec.kind, spec.shape, spec.dtype) == ("vector", expected.shape[1:], "float32")
    np.testing.assert_array_equal(spec.encode(raw[0]), expected[0], strict=True)
    for batch in raw, concatenate(space, raw, create_empty_array(space, count)):
        np.testing.assert_array_equal(spec.encode(batch), expected, strict=True)


@pytest.mark.parametrize(
    ("space", "by_hand"),
    [
        (byte_box(20, 30, 3), lambda x: x),
        (byte_box(8, 8, 12), lambda x: x),
        (byte_box(20, 30), lambda x: np.dstack([x])),
        (byte_box(4, 20, 30), lambda x: np.dstack(list(x))),
        (byte_box(4, 20, 30, 3), lambda x: np.dstack(list(x))),
        (byte_box(4, 3, 20, 30), lambda x: np.dstack([plane for frame in x for plane in frame])),
        (spaces.Box(0, 1, (3, 9, 9), np.float64), lambda x: np.dstack(list(x)).astype(np.float32)),
    ],
)
def test_images_end_up_channels_last(space, by_hand):
    spec = ObservationSpec.from_json(ObservationSpec.from_space(space).to_json())
    raw = [space.sample(), space.sample()]
    expected = np.stack([by_hand(one) for one in raw])
    assert (spec.kind, spec.shape, spec.dtype) == ("image", expected.shape[1:], expected.dtype.name)
    np.testing.assert_array_equal(spec.encode(raw), expected, strict=True)
    np.testing.assert_array_equal(spec.encode(raw[1]), expected[1], strict=True)


def test_stacked_ram_is_a_vector():
    assert ObservationSpec.from_space(byte_box(4, 128)).shape == (512,)


@pytest.mark.parametrize(
    ("space", "raw", "message"),
    [
        (spaces.Box(0, 1, (4,)), np.zeros(5), r"shape \(4,\)"),
        (spaces.Box(0, 1, (4,)), np.zeros((2, 2, 4)), r"shape \(4,\)"),
        (spaces.Discrete(3), 3, "from 0 to 2"),
        (spaces.Discrete(3), None, "numbers"),
        (spaces.Dict(a=spaces.Discrete(3)), {"b": 0}, r"no entry \['a'\]"),
        (byte_box(8, 8, 3), np.full((8, 8, 3), 0.5), "Do not rescale"),
    ],
)
def test_a_wrong_observation_is_refused(space, raw, message):
    with pytest.raises(ValueError, match=message):
        ObservationSpec.from_space(space).encode(raw)


@pytest.mark.parametrize(
    ("space", "kind", "sizes", "action", "sent"),
    [
        (spaces.Discrete(3, start=-1), "discrete", (3,), 0, -1),
        (spaces.MultiDiscrete([[2], [3]], start=[[5], [0]]), "multidiscrete", (2, 3), [1, 2], [[6], [2]]),
        (spaces.MultiBinary([1, 2]), "multibinary", (2, 2), [1, 0], [[1, 0]]),
        (spaces.Box(-1, 2, (1, 3)), "box", (3,), [-5, 0.25, 5], [[-1, 0.25, 2]]),
        (spaces.Box(0, np.inf, (2,), np.float64), "box", (2,), [-1, 1e9], [0, 1e9]),
        (spaces.Box(0, 9, (2,), np.int32), "box", (2,), [2.7, 11], [3, 9]),
        (spaces.Box(-1, 1, ()), "box", (1,), [3.0], 1),
    ],
)
def test_actions_are_sent_in_the_environments_form(space, kind, sizes, action, sent):
    spec = ActionSpec.from_json(ActionSpec.from_space(space).to_json())
    assert spec == ActionSpec.from_space(space)
    assert (spec.kind, spec.sizes) == (kind, sizes)
    np.testing.assert_array_equal(spec.decode(np.array(action)), np.array(sent, space.dtype), strict=True)
    np.testing.assert_array_equal(
        spec.decode(np.array([action] * 2)), np.array([sent] * 2, space.dtype), strict=True
    )


@pytest.mark.parametrize(
    ("spec", "space", "message"),
    [
        (ObservationSpec, spaces.Text(5), "Text observation"),
        (
            ObservationSpec,
            spaces.Dict(a=spaces.Sequence(spaces.Discrete(2))),
            r"Sequence observation space \(at \['a'",
        ),
        (ObservationSpec, spaces.Graph(spaces.Discrete(2), None), "Graph observation"),
        (ObservationSpec, byte_box(2, 2, 2, 2, 2), "too many axes"),
        (ObservationSpec, spaces.Dict(), "empty"),
        (ActionSpec, spaces.Tuple([spaces.Text(2)]), "Text action"),
        (ActionSpec, spaces.Box(0, 1, (0,)), "empty"),
    ],
)
def test_other_spaces_are_refused_by_name(spec, space, message):
    with pytest.raises(InputError, match=message):
        spec.from_space(space)


def test_multidiscrete_is_one_hot_and_mixed_actions_find_their_places():
    spec = ObservationSpec.from_space(spaces.MultiDiscrete([[2], [3]], start=[[5], [0]]))
    assert spec.encode(np.array([[6], [0]])).tolist() == [0, 1, 1, 0, 0]
    inner = spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.MultiBinary(2)])
    action = ActionSpec.from_space(
        spaces.Dict(a=spaces.Box(0, 9, (2,)), b=inner, c=spaces.Discrete(3, start=4))
    )
    decoded = ActionSpec.from_json(action.to_json()).decode(np.array([1, 0, 2, 7, 8, -3], np.float32))
    np.testing.assert_equal(decoded, {"a": [7, 8], "b": ([-1], [1, 0]), "c": 6})


def test_nan_is_found_among_named_parts():
    space = spaces.Dict(image=byte_box(3, 3, 1), vector=spaces.Box(0, 1, (2,)))
    spec, raw = ObservationSpec.from_space(space), [space.sample() for _ in range(3)]
    raw[0]["image"][:], raw[2]["vector"][1] = 255, np.nan
    assert spec.non_finite_rows(spec.encode(raw)) == [2]
