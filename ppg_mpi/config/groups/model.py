"""The network: its encoder, its recurrent core, its heads and its first weights."""

from dataclasses import dataclass

from ppg_mpi.config.groups.base import Group, setting
from ppg_mpi.envs.observations import ObservationSpec, PolicyView
from ppg_mpi.errors import InputError

# A model can take the weights of another only if it has the same values of these.
SHAPE_SETTINGS = (
    "encoder", "chans", "outsize", "blocks", "stride", "hidden_sizes", "activation", "normalize_obs",
    "recurrent", "recurrent_size", "last_action", "critic_obs", "policy_obs",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Group):
    title = "Model"

    arch: str = setting(
        "dual",
        "the value head reads its own encoder, the policy's, or the policy's without gradient",
        choices=("dual", "shared", "detach"),
    )
    critic_obs: tuple[str, ...] | None = setting(
        None, "parts of the observation that only the value function sees; for PettingZoo also state"
    )
    policy_obs: tuple[str, ...] | None = setting(
        None, "parts that the policy sees; none is the one named policy or actor, if there is one"
    )
    init_from: str | None = setting(
        None, "weights to start from: a run folder, a file or checkpoint of one, or OpenAI's model.jd"
    )
    encoder: str = setting(
        "auto",
        "impala, impala-gap, impala-peak, mlp or package.module:function; auto follows the observation",
    )
    chans: tuple[int, ...] = setting(
        (16, 32, 32), "channels of each IMPALA stack", ge=1, le=2048, needs="impala"
    )
    blocks: tuple[int, ...] | None = setting(
        None, "residual blocks in each of those stacks; none is 2 each", ge=0, le=2, needs="impala"
    )
    stride: int = setting(
        1,
        "stride of the first IMPALA convolution; 2 leaves a quarter of the work",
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
    recurrent_size: int = setting(128, "units of the recurrent layer", ge=1, le=16384, needs="memory")
    last_action: bool = setting(False, "the IMPALA encoder also reads the episode's previous action")
    log_std_init: float | None = setting(
        None,
        "initial log standard deviation of continuous actions, in half-widths of their bounds; "
        "none is 0, or what suits a character's actions, or that of init_from",
        ge=-20,
        le=5,
        needs="continuous",
    )
    log_std_fall: float | None = setting(
        None,
        "the most by which that may fall over the run, at an even pace; none is no limit",
        ge=0,
        needs="continuous",
    )
    smooth_noise_steps: int = setting(
        0,
        "the noise of continuous actions starts correlated in time, and is independent after this many steps",
        ge=0,
        needs="continuous",
    )
    normalize_obs: bool = setting(
        False, "standardise vector observations with running statistics", needs="normalizer"
    )
    normalize_obs_steps: int | None = setting(
        None, "freeze those statistics after this many steps; none is never", ge=1, needs="normalizer"
    )
    train_mode: bool = setting(
        True,
        "updates run your own encoder and extension in torch's training mode, as Dropout and BatchNorm need",
    )
    model_version: int = setting(
        3, "how the model picks and scales its inputs and actions; a stored run keeps its own", ge=1, le=3
    )

    def policy_view(self, observation: ObservationSpec) -> PolicyView:
        """What the policy sees of it."""
        usual = observation.groups_for_the_policy() if self.model_version > 2 else None
        return observation.for_policy(self.critic_obs, self.policy_obs or usual)

    def _check(self) -> None:
        if self.critic_obs and self.arch != "dual":
            raise InputError(
                f"critic_obs needs an encoder for the value alone, and arch={self.arch} has none. "
                "Set arch=dual."
            )
        if self.blocks is not None and len(self.blocks) != len(self.chans):
            raise InputError(
                f"blocks={self.blocks} and chans={self.chans} differ in length. Give one of each per stack."
            )
