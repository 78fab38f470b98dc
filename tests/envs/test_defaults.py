"""What a run makes of an environment's groups, masks and bounds, when no setting speaks of them."""

from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from ppg_mpi import Config, Trainer, cli, load_policy
from ppg_mpi.envs import ActionSpec, ObservationSpec, make_envs
from ppg_mpi.errors import InputError, SharedError
from ppg_mpi.models.build import build_model
from tests.envs.stand_ins import Lab
from tests.envs.toys import Glimpse, Picky
from tests.lessons import Lease
from tests.tasks import SCHEDULE, train_fn, trained

ONCE = SCHEDULE | {"workers": 1, "interacts_total": 32, "n_pi": 0}
VECTOR = ObservationSpec.from_space(spaces.Box(-1, 1, (1,)))


@pytest.mark.parametrize(
    ("groups", "settings", "seen"),
    [
        ("policy teacher", {}, "policy"),
        ("actor camera critic", {}, "actor"),
        ("policy teacher", {"arch": "shared"}, "policy"),
        ("critic policy teacher", {"critic_obs": "critic"}, "policy"),
        ("actor camera critic", {"policy_obs": "actor,camera"}, "actor camera"),
        ("privileged_state state", {}, "state"),
        ("actor goal", {}, "actor goal"),
        ("critic policy", {"model_version": 2}, "critic policy"),
    ],
)
def test_the_policy_sees_only_its_own_groups(groups, settings, seen):
    names = groups.split()
    spec = ObservationSpec.from_space(spaces.Dict({name: spaces.Box(-1, 1, (1,)) for name in names}))
    model = build_model(Config(**settings), spec, ActionSpec("discrete", (2,)))
    blank, *changed = model(torch.cat([torch.zeros(1, len(names)), torch.eye(len(names))])).policy
    assert [
        name for name, policy in zip(names, changed, strict=True) if not policy.equal(blank)
    ] == seen.split()


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["dual", "shared", "detach"])
def test_a_simulators_policy_is_deployed_without_the_other_groups(arch, tmp_path, capsys):
    task = ONCE | {"arch": arch, "n_pi": 1}
    fused = train_fn(**task, vec_env_fn=Lab, log_dir=tmp_path).model
    assert "the policy sees actor;" in capsys.readouterr().out
    assert load_policy(tmp_path).act({"actor": [0.0]}).shape == (1,)
    plain = trained(task | {"kernel": "torch"}, vec_env_fn=Lab).model
    torch.testing.assert_close(fused.state_dict(), plain.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_weights_that_saw_other_groups_are_refused_with_the_flag(tmp_path):
    train_fn(**ONCE, vec_env_fn=Lab, policy_obs="actor,teacher", log_dir=tmp_path)
    with pytest.raises(InputError, match="--policy_obs actor,teacher"):
        Trainer(Config(**ONCE, init_from=tmp_path), vec_env_fn=Lab)
    with pytest.raises(InputError, match=r"policy_obs names 'actr'.*actor"):
        Trainer(Config(**ONCE, policy_obs="actr"), vec_env_fn=Lab)


def picky_vector(num_envs, seed, way):
    return gymnasium.vector.SyncVectorEnv([partial(Picky, way)] * num_envs)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["info", "obs", "method"])
def test_an_offered_mask_is_used(way):
    """Picky fails on an illegal action."""
    for function in ({"env_fn": Picky}, {"vec_env_fn": picky_vector}):
        assert trained(ONCE | {"env_kwargs": {"way": way}}, **function).stats()["Opt/entropy"] < 1.1
    with pytest.raises(AssertionError):
        trained(ONCE | {"env_kwargs": {"way": way}, "action_mask": False}, env_fn=Picky)


class Unmasked(Picky):
    def __init__(self):
        super().__init__(way="none")


@pytest.mark.slow
def test_a_run_that_found_a_mask_needs_it_from_then_on(tmp_path, capsys):
    train_fn(**ONCE, env_name="tests.envs.toys:Picky", log_dir=tmp_path)
    assert cli.main(["eval", str(tmp_path), "--episodes=2"]) == 0
    with pytest.raises(ValueError, match="as mask="):
        load_policy(tmp_path).act({"x": np.ones(4)})
    assert cli.main(["eval", str(tmp_path), f"--env_name={__name__}:Unmasked"]) == 2
    assert "offers no action mask" in capsys.readouterr().err
    with pytest.raises(InputError, match="cannot change action_mask"):
        train_fn(log_dir=tmp_path, resume=True, action_mask=False)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["method", "none"])
def test_environments_in_other_processes_survive_the_search_for_a_mask(way):
    made = gymnasium.vector.AsyncVectorEnv([partial(Picky, way)])
    with closing(make_envs("custom", 1, 0, vec_env_fn=lambda *_: made)) as envs:
        assert envs.action_spec.masked == (way == "method") and made.call("way") == (way,)


def test_a_mask_that_only_steps_give_is_not_passed_over():
    class Late(Glimpse):
        def step(self, action):
            return *super().step(action)[:4], {"action_mask": np.ones(2)}

    vector = {"vec_env_fn": lambda count, _: gymnasium.vector.SyncVectorEnv([Late] * count)}
    for function in ({"env_fn": Late}, vector):
        with pytest.raises(SharedError, match="its reset gives none"):
            make_envs("custom", 1, 0, **function).step(np.zeros(1, int))


@pytest.mark.parametrize(
    ("low", "high", "dtype", "center", "spread"),
    [
        (-100, 100, "f4", 0, 1),
        (-8, 8, "f4", 0, 8),
        (-50, 50, "f4", 0, 50),
        (-3, 3, "f4", 0, 3),
        (10, 30, "f4", 20, 10),
        (-20, 80, "f4", 30, 50),
        (-128, 127, "i1", 0, 1),
        (0, 2**16 - 1, "u2", 1, 1),
        (0, 100, "u1", 50, 50),
    ],
)
def test_only_bounds_that_were_chosen_as_a_range_set_the_scale(low, high, dtype, center, spread):
    model = build_model(Config(), VECTOR, ActionSpec.from_space(spaces.Box(low, high, (1,), dtype)))
    mean, log_std = model(torch.zeros(1, 1)).policy[0].tolist()
    assert (mean, np.exp(log_std)) == pytest.approx((center, spread))


@pytest.mark.parametrize(("bound", "scale"), [(3, 3), (8, 1)])
def test_a_simulators_bounds_are_loose_sooner(bound, scale):
    class Loose(Lease):
        single_action_space = spaces.Box(-bound, bound, (1,))

    spec = make_envs("custom", 1, 0, vec_env_fn=Loose).action_spec
    assert ActionSpec.from_json(spec.to_json()).centers_and_scales(3).tolist() == [[0], [scale]]
    assert spec.unscaled_bounds(3) == ([] if scale == bound else [bound])


CAR = spaces.Box(np.float32([-1, 0, 0]), np.float32([1, 1, 1]))


@pytest.mark.parametrize(
    ("space", "version", "centers", "scales"),
    [
        (CAR, 3, [0, 0, 0], [1, 1, 1]),
        (spaces.Dict(gas=spaces.Box(0, 1, (1,)), wheel=spaces.Box(-2, 2, (1,))), 3, [0, 0], [1, 2]),
        (CAR, 2, [0, 0.5, 0.5], [1, 0.5, 0.5]),
        (spaces.Box(0, 1, (2,)), 3, [0.5, 0.5], [0.5, 0.5]),
        (spaces.Box(np.float32([-1, 0]), np.float32([1, 20])), 3, [0, 10], [1, 10]),
    ],
)
def test_pedals_start_released(space, version, centers, scales):
    assert ActionSpec.from_space(space).centers_and_scales(version).tolist() == [centers, scales]


@pytest.mark.parametrize(("low", "high", "dtype"), [(0, 2**16 - 1, "u2"), (-(2**15), 2**15 - 1, "i2")])
@pytest.mark.parametrize(("far", "near"), [(1, 0), (1000, 600), (30_000, 20_000)])
def test_an_image_with_its_types_range_reaches_the_encoder_near_1(low, high, dtype, far, near):
    spec = ObservationSpec.from_space(spaces.Box(low, high, (2, 2, 1), dtype))
    model = build_model(Config(encoder="mlp"), spec, ActionSpec("discrete", (2,)))
    seen = []
    first = next(layer for layer in model.policy_encoder.modules() if isinstance(layer, torch.nn.Linear))
    first.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(torch.tensor([far, far, near, near]).float().view(1, 2, 2, 1))
    assert seen[0].abs().max() < 2 and seen[0].max() - seen[0].min() > 0.3
