"""The settings of the machine take effect, and change only the rounding."""

import functools

import pytest
import torch

from ppg_mpi import Config, Trainer
from tests.settings.tiny import checks
from tests.tasks import CARTPOLE, PROCGEN, STALE_EWMA, fingerprint, trained, without_costs

pytestmark = pytest.mark.slow
ONE_CYCLE = {"workers": 1, "n_pi": 1, "n_aux_epochs": 1, "interacts_total": 2 * 32}


@functools.cache
def weights_on_procgen(**change):
    # A larger epsilon, or Adam would blow a gradient that is all rounding error up to a full step.
    return trained(PROCGEN | ONE_CYCLE | {"adam_eps": 1e-2} | change).model.state_dict()


@checks("kernel", "micro_batch", "threads")
@pytest.mark.parametrize("change", [{"kernel": "torch"}, {"micro_batch": 5}, {"threads": 2}], ids=str)
def test_on_frames_a_setting_changes_only_the_rounding(change):
    torch.testing.assert_close(weights_on_procgen(**change), weights_on_procgen(), atol=2e-5, rtol=0)


@checks("kernel")
@pytest.mark.parametrize(
    "more", [{}, {"env_name": "Pendulum-v1", "n_epoch_vf": 2, "arch": "detach"}, STALE_EWMA]
)
def test_the_fused_mlp_changes_only_the_rounding(more):
    settings = CARTPOLE | {"adam_eps": 1e-2, "max_grad_norm": 0.1, "normalize_obs": True} | more
    fused, plain = trained(settings | {"kernel": "fused"}), trained(settings | {"kernel": "torch"})
    assert fingerprint(fused.model) != fingerprint(plain.model)
    torch.testing.assert_close(fused.model.state_dict(), plain.model.state_dict(), atol=2e-6, rtol=0)
    assert without_costs(fused.stats()).keys() == without_costs(plain.stats()).keys()


def test_a_hook_added_between_iterations_is_called_and_the_gradient_is_still_clipped():
    settings, calls = CARTPOLE | {"adam_eps": 1e-2, "max_grad_norm": 0.01}, []
    trainer = Trainer(Config(**settings))
    trainer.step()
    trainer.model.policy_head.register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    while not trainer.finished:
        trainer.step()
    assert set(calls) == {False, True}
    torch.testing.assert_close(
        trainer.model.state_dict(), trained(settings).model.state_dict(), atol=2e-6, rtol=0
    )


@checks("threads", "micro_batch")
def test_threads_and_micro_batch_reach_the_encoder_and_threads_are_given_back():
    trainer, seen = Trainer(Config(**CARTPOLE | {"threads": 2, "micro_batch": 3})), set()
    trainer.model.policy_encoder.register_forward_pre_hook(
        lambda _, inputs: seen.add((torch.get_num_threads(), len(inputs[0])))
    )
    trainer.step()
    assert seen == {(2, 3), (2, 1)}
    assert torch.get_num_threads() == 1


@checks("compile")
def test_compile_gives_the_same_training():
    # Compiling takes time for each layer. tests/models/test_impala.py traces the whole encoder.
    settings = PROCGEN | {"chans": (4,), "blocks": (0,), "arch": "shared", "n_pi": 0}
    settings |= {"interacts_total": 128, "adam_eps": 1e-2}
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    compiled = trained(settings | {"compile": True})
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > before
    torch.testing.assert_close(
        compiled.model.state_dict(), trained(settings).model.state_dict(), atol=1e-4, rtol=0
    )


@checks("precision")
def test_bf16_is_only_in_the_encoder():
    trainer, dtypes = Trainer(Config(**PROCGEN, precision="bf16")), {}
    for name in ("policy_encoder", "policy_head", "value_encoder", "value_head"):
        getattr(trainer.model, name).register_forward_hook(
            lambda _, __, out, name=name: dtypes.update({name: out.dtype})
        )
    row, exact = trainer.step(), Trainer(Config(**PROCGEN)).step()
    assert dtypes == {name: torch.bfloat16 if "encoder" in name else torch.float32 for name in dtypes}
    assert row["Opt/loss_vf"] == pytest.approx(exact["Opt/loss_vf"], rel=0.1)
