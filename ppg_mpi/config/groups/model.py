"""The network: its encoder, its recurrent layer, its heads and its initial weights."""

from dataclasses import dataclass

from ppg_mpi.config.groups.base import Group, setting
from ppg_mpi.envs.observations import ObservationSpec, PolicyView
from ppg_mpi.errors import InputError

# A model can load another model's weights only if both have the same SHAPE_SETTINGS.
SHAPE_SETTINGS = (
    "encoder", "chans", "outsize", "blocks", "stride", "hidden_sizes", "activation", "normalize_obs",
    "recurrent", "recurrent_size", "last_action", "critic_obs", "policy_obs",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Group):
    """The settings for the network's architecture and initialisation."""

    title = "Model"

    arch: str = setting(
        "dual",
        "whether the value function has its own encoder (dual), shares the policy's (shared), or reads the "
        "policy's without sending gradients into it (detach)",
        choices=("dual", "shared", "detach"),
    )
    critic_obs: tuple[str, ...] | None = setting(
        None,
        "parts of the observation that only the value function sees; for PettingZoo, state names the "
        "global state",
    )
    policy_obs: tuple[str, ...] | None = setting(
        None,
        "parts of the observation that the policy sees; none is the part named policy or actor, if "
        "there is one",
    )
    init_from: str | None = setting(
        None,
        "weights to start from: a run folder, one of its weight files or checkpoints, or OpenAI's model.jd",
    )
    encoder: str = setting(
        "auto",
        "the network that encodes observations: impala, impala-gap, impala-peak, mlp or "
        "package.module:function; auto chooses by the observation space",
    )
    chans: tuple[int, ...] = setting(
        (16, 32, 32), "channels of each IMPALA stack", ge=1, le=2048, needs="impala"
    )
    blocks: tuple[int, ...] | None = setting(
        None, "residual blocks in each IMPALA stack; none is 2 in each", ge=0, le=2, needs="impala"
    )
    stride: int = setting(
        1,
        "stride of the first IMPALA convolution; 2 cuts the computation to a quarter",
        ge=1,
        le=2,
        needs="impala",
    )
    outsize: int = setting(256, "output features of the IMPALA encoder", ge=1, le=65536, needs="impala")
    hidden_sizes: tuple[int, ...] = setting(
        (64, 64), "units in each layer of the MLP encoder", ge=1, le=16384, needs="mlp"
    )
    activation: str = setting(
        "tanh", "activation function of the MLP encoder", choices=("tanh", "relu", "elu", "silu"), needs="mlp"
    )
    recurrent: str = setting("none", "recurrent layer after the encoder", choices=("none", "gru", "lstm"))
    recurrent_size: int = setting(128, "units of the recurrent layer", ge=1, le=16384, needs="recurrent")
    last_action: bool = setting(
        False, "give the IMPALA encoder the episode's previous action as an extra input"
    )
    log_std_init: float | None = setting(
        None,
        "initial log standard deviation of continuous actions, in units of half their range; none is 0, or "
        "a value that suits a character's actions, or that of init_from",
        ge=-20,
        le=5,
        needs="continuous",
    )
    log_std_fall: float | None = setting(
        None,
        "the most that the log standard deviation may fall over the run, with a floor that drops linearly; "
        "none is no limit",
        ge=0,
        needs="continuous",
    )
    smooth_noise_steps: int = setting(
        0,
        "the exploration noise of continuous actions starts out correlated in time, and becomes "
        "independent after this many steps",
        ge=0,
        needs="continuous",
    )
    normalize_obs: bool = setting(
        False, "standardise vector observations with running statistics", needs="normalizer"
    )
    normalize_obs_steps: int | None = setting(
        None,
        "stop updating the statistics of normalize_obs after this many steps; none never stops",
        ge=1,
        needs="normalizer",
    )
    train_mode: bool = setting(
        True,
        "run your own encoder and extension in torch's training mode during updates, as Dropout and "
        "BatchNorm need",
    )
    model_version: int = setting(
        3,
        "version of the rules by which the model selects and scales its inputs and actions; a saved "
        "run keeps its own",
        ge=1,
        le=3,
    )

    def policy_view(self, observation: ObservationSpec) -> PolicyView:
        """Return the part of the observation that the policy sees, given `critic_obs` and `policy_obs`."""
        usual = observation.groups_for_the_policy() if self.model_version > 2 else None
        return observation.for_policy(self.critic_obs, self.policy_obs or usual)

    def _check(self) -> None:
        if self.critic_obs and self.arch != "dual":
            raise InputError(
                f"critic_obs needs a separate encoder for the value function, and arch={self.arch} has "
                "none. Set arch=dual."
            )
        if self.blocks is not None and len(self.blocks) != len(self.chans):
            raise InputError(
                f"blocks={self.blocks} and chans={self.chans} differ in length. Give one of each per stack."
            )
