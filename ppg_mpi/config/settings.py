"""Every setting of a run, with its default, its meaning and its limits."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from ppg_mpi.config.motion_presets import AMP, AMP_PARTS
from ppg_mpi.config.presets import preset_settings
from ppg_mpi.config.values import Rule, show
from ppg_mpi.envs import canonical_name, check_procgen_settings, is_procgen
from ppg_mpi.envs.task import UNNAMED, complete_options
from ppg_mpi.errors import InputError, did_you_mean

NEED_A_FOLDER = ("tensorboard", "wandb", "eval_every", "snapshot_every", "video_every")


@dataclass(frozen=True)
class Setting(Rule):
    """All that is known about a field of Config, beside its type and default."""

    section: str = ""  # opens a new group in --help and in the settings reference
    bookkeeping: bool = False  # leaves the experiment as it is, though it may change the rounding
    may_rise: bool = False  # a resumed run may raise it
    needs: tuple[str, ...] = ()  # it has no effect on a run that lacks one of these parts

    @property
    def may_change(self) -> bool:
        """When a run is resumed."""
        return self.bookkeeping or self.may_rise


def setting(default: Any, help: str, *, needs: str = "", hashable: bool = True, **about: Any) -> Any:
    return field(
        default=default, hash=hashable, metadata={"about": Setting(help, needs=tuple(needs.split()), **about)}
    )


@dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of a run. The defaults are the PPG paper's, but for `workers`, of which it had 4.

    Values may be given as text ("100M", "1/4"). A bad one raises a ValueError that names it.
    """

    env_name: str = setting(
        "coinrun",
        "a Procgen game, mimic, a Gymnasium or gym id, module:Id, module:function, or envpool:TASK",
        section="Task",
    )
    vec_env_fn: str | None = setting(
        None, "in place of env_name: module:function, which makes a batched simulator from (num_envs, seed)"
    )
    env_kwargs: dict[str, Any] | None = setting(  # noqa: RUF009
        None, "a JSON object of the environment's own options", hashable=False
    )
    action_mask: bool = setting(False, "take only the actions that the environment says are legal")
    atari: bool = setting(
        False, "Atari's standard preprocessing: no-ops, frame skip, 84 x 84, grey, 4 frames"
    )
    distribution_mode: str = setting(
        "hard",
        "Procgen's difficulty",
        choices=("easy", "hard", "extreme", "memory", "exploration"),
        needs="procgen",
    )
    num_levels: int = setting(
        0, "Procgen levels to train on; 0 is all", at_least=0, below=2**31, needs="procgen"
    )
    start_level: int = setting(0, "the first of those levels", at_least=0, below=2**31, needs="procgen")
    interacts_total: int = setting(
        100_000_000, "steps to train on, over all workers", at_least=1, may_rise=True
    )
    stop_at_return: float | None = setting(
        None, "finish early, once EpRewRecent is surely at this or above", bookkeeping=True
    )
    seed: int | None = setting(None, "source of all randomness; none draws one and logs it", at_least=0)

    workers: int | None = setting(
        None,
        "logical workers, shared out among the ranks; none is one a rank",
        at_least=1,
        at_most=65536,
        section="Batch",
    )
    num_envs: int = setting(64, "environments per worker", at_least=1, at_most=16384)
    nstep: int = setting(256, "steps per environment in each iteration", at_least=1)
    nminibatch: int = setting(8, "minibatches per epoch", at_least=1)
    minibatch_unit: str = setting(
        "trajectory", "what the policy phase shuffles", choices=("trajectory", "step"), needs="no_memory"
    )
    preempt: float | None = setting(
        None, "the share of workers whose finished rollout ends the others' early", above=0, at_most=1
    )
    preempt_from: str | None = setting(
        None, "repeat a run with preempt: its folder, whose log has each rollout's length"
    )
    batch_divisor: int = setting(
        1, "divide the batch by this, and adjust other settings to keep the learning curve", at_least=1
    )
    applied_batch_divisor: int = setting(
        1, "the divisor that the other settings already include; the trainer sets it", at_least=1
    )

    arch: str = setting(
        "dual",
        "the value head reads its own encoder, the policy's, or the policy's without gradient",
        choices=("dual", "shared", "detach"),
        section="Model",
    )
    critic_obs: tuple[str, ...] | None = setting(
        None, "parts of the observation that only the value function sees; for PettingZoo also state"
    )
    init_from: str | None = setting(
        None, "weights to start from: a run folder, a file or checkpoint of one, or OpenAI's model.jd"
    )
    encoder: str = setting(
        "auto",
        "impala, impala-gap, impala-peak, mlp or package.module:function; auto follows the observation",
    )
    chans: tuple[int, ...] = setting(
        (16, 32, 32), "channels of each IMPALA stack", at_least=1, at_most=2048, needs="impala"
    )
    blocks: tuple[int, ...] | None = setting(
        None, "residual blocks in each of those stacks; none is 2 each", at_least=0, at_most=2, needs="impala"
    )
    stride: int = setting(
        1,
        "of the first IMPALA convolution; 2 leaves a quarter of the work",
        at_least=1,
        at_most=2,
        needs="impala",
    )
    outsize: int = setting(
        256, "features out of the IMPALA encoder", at_least=1, at_most=65536, needs="impala"
    )
    hidden_sizes: tuple[int, ...] = setting(
        (64, 64), "layers of the MLP encoder", at_least=1, at_most=16384, needs="mlp"
    )
    activation: str = setting(
        "tanh", "of the MLP encoder", choices=("tanh", "relu", "elu", "silu"), needs="mlp"
    )
    recurrent: str = setting("none", "memory after the encoder", choices=("none", "gru", "lstm"))
    recurrent_size: int = setting(128, "units of that memory", at_least=1, at_most=16384, needs="memory")
    last_action: bool = setting(False, "the IMPALA encoder also reads the episode's previous action")
    log_std_init: float = setting(
        0.0,
        "the first log standard deviation of continuous actions, in half-widths of their bounds",
        at_least=-20,
        at_most=5,
        needs="continuous",
    )
    normalize_obs: bool = setting(
        False, "standardise vector observations with running statistics", needs="normalizer"
    )
    normalize_obs_steps: int | None = setting(
        None, "freeze those statistics after this many steps; none is never", at_least=1, needs="normalizer"
    )
    model_version: int = setting(
        2, "how the model scales its inputs and actions; a stored run keeps its own", at_least=1, at_most=2
    )

    extension: str | None = setting(
        None, "your own reward, loss terms, phases and more: package.module:Class", section="Extending"
    )
    optimizer: str = setting(
        "adam", "adam, soap, a class of torch.optim such as rmsprop, or package.module:function"
    )
    lr_schedule: str | None = setting(
        None,
        "a factor on lr and aux_lr that replaces lr_decay: constant, linear, trapezoid or module:function; "
        "or adaptive, which moves lr to hold desired_kl",
    )

    objective: str = setting(
        "ppo",
        "the loss; none leaves only an extension's",
        choices=("ppo", "vtrace", "none"),
        section="Policy phase",
    )
    n_epoch_pi: int = setting(1, "policy epochs per iteration", at_least=1)
    n_epoch_vf: int = setting(1, "value epochs; if it differs from n_epoch_pi they run apart", at_least=0)
    gamma: float = setting(0.999, "discount", at_least=0, at_most=1)
    lambda_: float = setting(0.95, "lambda of GAE and V-trace", at_least=0, at_most=1)
    horizon_growth: float = setting(
        1.0, "1 - gamma and 1 - lambda_ shrink by this factor over the run", at_least=1, needs="ppo"
    )
    lr: float = setting(5e-4, "the optimiser's step size", at_least=0)
    lr_decay: bool = setting(
        False, "lower lr and aux_lr linearly, to 0 at interacts_total", needs="no_schedule"
    )
    lr_halved_at: int | None = setting(
        None, "beside any schedule but adaptive, divide lr and aux_lr by 1 + steps / this", at_least=1
    )
    beta1: float = setting(0.9, "Adam's first-moment decay", at_least=0, below=1, needs="adam")
    beta2: float = setting(0.999, "Adam's second-moment decay", at_least=0, below=1, needs="adam")
    adam_eps: float = setting(1e-8, "Adam's epsilon, in both phases", above=0, needs="adam")
    max_grad_norm: float | None = setting(None, "clip the gradient to this norm, in both phases", above=0)
    clip_param: float = setting(
        0.2, "PPO's clipping range; 0 turns clipping off", at_least=0, below=1, needs="ppo"
    )
    clip_value: float | None = setting(
        None, "clip the value's change to this, as PPO clips the policy's", above=0, needs="ppo value_epochs"
    )
    target_kl: float | None = setting(
        None, "end an iteration's policy updates after one whose approxkl is above this", above=0
    )
    desired_kl: float = setting(
        0.01,
        "the KL from an iteration's first policy that lr_schedule=adaptive holds",
        above=0,
        needs="adaptive",
    )
    kl_penalty: float = setting(
        0.0, "weight of the KL penalty towards the proximal policy", at_least=0, needs="ppo"
    )
    entcoef: float = setting(0.01, "weight of the entropy bonus", at_least=0)
    vfcoef: float = setting(0.5, "weight of the value loss", at_least=0, needs="value_epochs")
    change_coef: float = setting(
        0.0, "weight of the loss for predicting where the action will change the picture", at_least=0
    )
    normalize_advantage: bool = setting(True, "standardise advantages over all workers", needs="ppo")
    clip_reward: float | None = setting(
        None, "learn from rewards clipped to plus or minus this; the logs keep them whole", above=0
    )
    normalize_reward: bool = setting(True, "divide rewards by the spread of their discounted sum")
    reward_gamma: float = setting(0.99, "discount of that sum", at_least=0, at_most=1, needs="reward_scaling")
    rho_clip_ratio: float = setting(
        1.0, "V-trace's cap on the ratio in each temporal difference", above=0, needs="vtrace"
    )
    c_clip_ratio: float = setting(1.0, "V-trace's cap on the ratio in the trace", above=0, needs="vtrace")
    rho_pg_clip_ratio: float = setting(
        1.0, "V-trace's cap on the ratio in the policy gradient", above=0, needs="vtrace"
    )

    n_pi: int = setting(
        32, "policy iterations per auxiliary phase; 0 is no such phase", at_least=0, section="Auxiliary phase"
    )
    n_aux_epochs: int = setting(6, "epochs per auxiliary phase; 0 is no such phase", at_least=0)
    aux_mbsize: float = setting(
        4.0, "trajectories per worker in a minibatch: whole, or 1/k", at_least=1e-9, needs="aux_phase"
    )
    aux_fraction: float = setting(
        1.0, "the random share of each minibatch that is used", above=0, at_most=1, needs="aux_phase"
    )
    aux_lr: float = setting(5e-4, "the optimiser's step size", at_least=0, needs="aux_phase")
    aux_beta1: float = setting(0.9, "Adam's first-moment decay", at_least=0, below=1, needs="aux_phase adam")
    aux_beta2: float = setting(
        0.999, "Adam's second-moment decay", at_least=0, below=1, needs="aux_phase adam"
    )
    beta_clone: float = setting(
        1.0, "weight of the KL term that holds the policy in place", at_least=0, needs="aux_phase"
    )
    vf_true_weight: float = setting(1.0, "weight of the value head's loss", at_least=0, needs="aux_phase")

    kl_ewma_decay: float | None = setting(
        None,
        "use a moving average of the weights, with this decay, as the proximal policy",
        at_least=0,
        at_most=1,
        section="EWMA and staleness",
        needs="ppo",
    )
    adv_ewma_decay: float = setting(
        0.0, "decay of the advantage statistics", at_least=0, at_most=1, needs="ppo advantage_scaling"
    )
    staleness: int = setting(0, "iterations that a rollout waits before it is trained on", at_least=0)
    staleness_loss: str = setting(
        "decoupled",
        "how PPO's loss treats stale rollouts",
        choices=("decoupled", "behavior", "proximal"),
        needs="ppo staleness",
    )
    imp_samp_max: float = setting(100.0, "cap on the importance ratio; 0 or less is no cap", needs="ppo")

    device: str = setting(
        "auto", "where the model runs", choices=("auto", "cpu", "cuda"), section="Machine", bookkeeping=True
    )
    threads: int | None = setting(
        None,
        "threads per rank; none is its cores where that changes no bit, else 1",
        at_least=1,
        at_most=1024,
        bookkeeping=True,
    )
    kernel: str = setting(
        "auto",
        "native code or plain torch, for the encoder and V-trace",
        choices=("auto", "fused", "torch"),
        bookkeeping=True,
    )
    precision: str = setting(
        "float32", "arithmetic of the encoder; tf32 is for GPUs", choices=("float32", "tf32", "bf16")
    )
    compile: bool = setting(False, "run the encoder through torch.compile", bookkeeping=True)
    micro_batch: int | None = setting(
        None,
        "steps per pass through the model; none suits the model and the device",
        at_least=1,
        bookkeeping=True,
    )
    aux_store: str = setting(
        "auto",
        "keep the frames that later phases read, or render them again",
        choices=("auto", "memory", "replay"),
        needs="store",
        bookkeeping=True,
    )
    backend: str = setting(
        "mpi", "what sums the gradients", choices=("mpi", "gloo", "nccl"), bookkeeping=True
    )
    timeout: float = setting(
        600.0, "seconds without progress after which a rank counts as stuck", above=0, bookkeeping=True
    )

    log_dir: str | None = setting(
        "auto",
        "the run folder; auto is a new one under runs/, and none writes nothing",
        section="Output",
        bookkeeping=True,
    )
    label: str | None = setting(None, "the run's group in plots and tables", bookkeeping=True)
    checkpoint_minutes: float = setting(10.0, "minutes between checkpoints", at_least=0, bookkeeping=True)
    lossy_resume: bool = setting(
        False, "resume although the checkpoint lacks something that your objects held", bookkeeping=True
    )
    log_new_eps: bool = setting(
        False, "also log the episodes that ended since the last row", bookkeeping=True
    )
    log_info: tuple[str, ...] | None = setting(
        None, "entries of `info` at an episode's last step, to log as Info/<name>", bookkeeping=True
    )
    tensorboard: bool = setting(False, "also write the logs for TensorBoard", bookkeeping=True)
    wandb: str | None = setting(None, "also log to this Weights & Biases [ENTITY/]PROJECT", bookkeeping=True)
    quiet: bool = setting(False, "print no progress lines", bookkeeping=True)
    video_every: int | None = setting(
        None, "steps between the clips in videos/", at_least=1, bookkeeping=True
    )
    snapshot_every: int | None = setting(
        None, "steps between the weights kept in snapshots/", at_least=1, bookkeeping=True
    )
    eval_every: int | None = setting(
        None, "steps between held-out scores in eval.csv", at_least=1, bookkeeping=True
    )
    eval_episodes: int = setting(128, "episodes in each of those scores", at_least=1, bookkeeping=True)

    def __post_init__(self) -> None:
        for item in fields(self):
            value = SETTINGS[item.name].read(item.name, getattr(self, item.name), item.type)
            object.__setattr__(self, item.name, value)
        object.__setattr__(self, "env_name", UNNAMED if self.vec_env_fn else canonical_name(self.env_name))
        if is_procgen(self.env_name):
            check_procgen_settings(self.env_name, self.distribution_mode, self.num_levels, self.start_level)
        object.__setattr__(self, "env_kwargs", complete_options(self.env_name, self.env_kwargs))
        self._check_sizes()
        self._check_objective()
        self._check_style()
        self._check_machine()

    @classmethod
    def from_preset(cls, preset: str | None, /, **settings: Any) -> "Config":
        """The preset's settings, overridden by `settings`. A misspelt name gets a suggestion."""
        check_names(settings)
        below = preset_settings(preset)
        if below.get("env_kwargs") and isinstance(settings.get("env_kwargs"), dict):
            settings["env_kwargs"] = below["env_kwargs"] | settings["env_kwargs"]
        return cls(**{**below, **settings})

    @property
    def has_aux_phase(self) -> bool:
        return self.n_pi > 0 and self.n_aux_epochs > 0 and self.objective != "none"

    @property
    def adapts_lr(self) -> bool:
        return str(self.lr_schedule).lower() == "adaptive"

    @property
    def aux_spans(self) -> int:
        """The k of `aux_mbsize` = 1/k: how many spans of time each trajectory is cut into."""
        return max(1, round(1 / self.aux_mbsize))

    @property
    def shuffled_length(self) -> int:
        """The steps that stay together when the policy phase shuffles: as many as `nminibatch` allows, or
        1.
        """
        if self.minibatch_unit == "step" and self.recurrent == "none":
            return 1
        most = min(self.nstep, self.num_envs * self.nstep // self.nminibatch)
        return next(length for length in range(most, 0, -1) if self.nstep % length == 0)

    @property
    def steps_per_state(self) -> int:
        """A rollout records a recurrent state this often: wherever some phase can begin a sequence."""
        if self.last_action:
            return 1
        return math.gcd(self.shuffled_length, self.nstep // self.aux_spans if self.has_aux_phase else 0)

    @property
    def keeps_trajectories_whole(self) -> bool:
        return self.nminibatch <= self.num_envs and (
            self.minibatch_unit == "trajectory" or self.recurrent != "none"
        )

    def env_options(self) -> dict[str, Any]:
        """The keywords of `make_envs` that are settings."""
        names = ("distribution_mode", "num_levels", "start_level", "env_kwargs", "action_mask", "atari")
        return {name: getattr(self, name) for name in names}

    def non_default(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value != DEFAULTS[name]}

    def _check_sizes(self) -> None:
        if self.critic_obs and self.arch != "dual":
            raise InputError(
                f"critic_obs needs an encoder for the value alone, and arch={self.arch} has none. "
                "Set arch=dual."
            )
        if self.last_action and self.recurrent != "none":
            raise InputError(
                "last_action and recurrent are two kinds of memory. Set last_action=0, or recurrent=none."
            )
        if self.preempt_from and not self.preempt:
            raise InputError("preempt_from repeats a run with preempt. Give that run's preempt too.")
        if self.blocks is not None and len(self.blocks) != len(self.chans):
            raise InputError(
                f"blocks={self.blocks} and chans={self.chans} differ in length. Give one of each per stack."
            )
        steps = self.num_envs * self.nstep
        if self.nminibatch > steps:
            raise InputError(f"nminibatch={self.nminibatch} is above num_envs x nstep = {steps}. Lower it.")
        cuts_in_time = self.minibatch_unit == "trajectory" and self.nminibatch > self.num_envs
        if cuts_in_time and (self.nminibatch % self.num_envs or steps % self.nminibatch):
            raise InputError(
                f"nminibatch={self.nminibatch} is above num_envs={self.num_envs}, so each is cut into "
                f"equal spans. Make it num_envs times a divisor of nstep={self.nstep}, "
                "or set minibatch_unit=step."
            )
        count = max(self.aux_mbsize, 1 / self.aux_mbsize)
        if not math.isclose(count, round(count), rel_tol=1e-6):
            raise InputError(f"aux_mbsize must be a whole number or 1/k, not {self.aux_mbsize}.")
        if self.has_aux_phase and self.nstep % self.aux_spans:
            raise InputError(
                f"aux_mbsize=1/{self.aux_spans} cannot cut nstep={self.nstep} into equal spans. "
                "Use 1/k for a k that divides nstep."
            )

    def _check_style(self) -> None:
        """With only half of AMP, a run would go on, and learn no style."""
        has_style = self.env_name == "mimic" and (self.env_kwargs or {}).get("style") == "amp"
        is_whole = self.extension and self.normalize_obs and set(self.critic_obs or ()) == set(AMP_PARTS)
        if (has_style and not is_whole) or (self.extension == AMP and not has_style):
            raise InputError(
                "AMP needs style=amp in env_kwargs, and the amp preset's extension, critic_obs and "
                "normalize_obs. Use that preset, and leave those four as they are."
            )

    def _check_objective(self) -> None:
        if self.change_coef and (self.encoder, self.recurrent, self.precision == "bf16") != (
            "impala-peak",
            "none",
            False,
        ):
            raise InputError(
                "change_coef needs encoder=impala-peak and recurrent=none, without bf16. Set those, or "
                "change_coef=0."
            )
        if self.adapts_lr and self.lr_halved_at:
            raise InputError("lr_schedule=adaptive sets the rate by itself. Set lr_halved_at=none.")
        if self.adapts_lr and (
            self.objective != "ppo" or self.n_epoch_pi * self.nminibatch < 2 or not self.lr
        ):
            raise InputError(
                "lr_schedule=adaptive moves lr between PPO's updates. It needs objective=ppo, an lr above 0, "
                "and nminibatch or n_epoch_pi above 1."
            )
        if self.objective == "ppo":
            return
        if unused := [name for name in self.non_default() if "ppo" in SETTINGS[name].needs]:
            # Spelled out, since what a preset gave cannot be left out.
            defaults = " ".join(f"{name}={show(DEFAULTS[name])}" for name in unused)
            raise InputError(
                f"objective={self.objective} has no use for {', '.join(unused)}, which only PPO's loss "
                f"reads. Set {defaults}, or objective=ppo."
            )
        if self.objective == "none":
            if self.target_kl:
                raise InputError("objective=none logs no approxkl for target_kl to read. Leave that out.")
            return
        if self.n_epoch_pi != self.n_epoch_vf:
            raise InputError("objective=vtrace has one loss. Make n_epoch_pi and n_epoch_vf equal.")
        if not self.keeps_trajectories_whole:
            raise InputError(
                "objective=vtrace needs whole trajectories. "
                "Set minibatch_unit=trajectory, and nminibatch to num_envs or less."
            )

    def _check_machine(self) -> None:
        if self.kernel == "fused" and (self.compile or self.precision == "bf16"):
            raise InputError("kernel=fused excludes compile and precision=bf16. Set kernel=auto.")
        if self.log_dir is None and (unmet := [name for name in NEED_A_FOLDER if getattr(self, name)]):
            raise InputError(f"{unmet[0]} writes to the run folder. Give a log_dir.")


DEFAULTS: dict[str, Any] = {item.name: item.default for item in fields(Config)}
SETTINGS: dict[str, Setting] = {item.name: item.metadata["about"] for item in fields(Config)}


def check_names(names: Iterable[str]) -> None:
    for name in names:
        if name not in DEFAULTS:
            raise InputError(f"There is no setting {name!r:.60}.{did_you_mean(name, DEFAULTS)}")


def read_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Some of the settings, each as Config would hold it, without the checks that need all of them."""
    check_names(settings)
    types = {item.name: item.type for item in fields(Config)}
    typed = {name: SETTINGS[name].read(name, value, types[name]) for name, value in settings.items()}
    return typed | ({"env_name": canonical_name(typed["env_name"])} if "env_name" in typed else {})
