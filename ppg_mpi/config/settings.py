"""Config: all groups of settings as one flat class, with what is derived or checked across groups."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from ppg_mpi.config.files import layered
from ppg_mpi.config.groups import DEFAULTS, SETTINGS, AllGroups, check_names
from ppg_mpi.config.presets import preset_settings
from ppg_mpi.config.values import show
from ppg_mpi.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Config(AllGroups):
    """All settings of a run, as a frozen dataclass with keyword-only fields.

    The fields are listed in docs/settings.md. Their defaults are those of the PPG paper, except that the
    paper used 4 `workers`. A value may be given as text, as on the command line: "100M" or "1/4".

    Raises:
        ValueError: A value is invalid, or two settings conflict. The message names the setting.
    """

    @classmethod
    def from_preset(cls, preset: str | None, /, **settings: Any) -> "Config":
        """Create a Config from a preset.

        Args:
            preset: The name of a preset, such as "control". None starts from the defaults.
            **settings: Settings that override the preset's.

        Raises:
            ValueError: The preset or a setting does not exist, or a value is invalid.
        """
        check_names(settings)
        return cls(**layered(preset_settings(preset), settings))

    @property
    def has_aux_phase(self) -> bool:
        """Whether these settings turn on PPG's auxiliary phase."""
        return self.n_pi > 0 and self.n_aux_epochs > 0 and self.objective != "none"

    @property
    def shuffled_length(self) -> int:
        """The number of consecutive steps that stay together when the policy phase shuffles its data.

        It is 1 if single steps are shuffled. Otherwise it is the largest divisor of `nstep` that fits in a
        minibatch.
        """
        if self.minibatch_unit == "step" and self.recurrent == "none":
            return 1
        most = min(self.nstep, self.num_envs * self.nstep // self.nminibatch)
        return next(length for length in range(most, 0, -1) if self.nstep % length == 0)

    @property
    def steps_per_state(self) -> int:
        """The interval, in steps, at which a rollout stores the recurrent state.

        A state is needed at every step where the policy phase or the auxiliary phase can begin a sequence.
        """
        if self.last_action:
            return 1
        return math.gcd(self.shuffled_length, self.nstep // self.aux_spans if self.has_aux_phase else 0)

    @property
    def keeps_trajectories_whole(self) -> bool:
        """Whether each minibatch of the policy phase consists of whole trajectories of `nstep` steps."""
        return self.nminibatch <= self.num_envs and (
            self.minibatch_unit == "trajectory" or self.recurrent != "none"
        )

    def non_default(self) -> dict[str, Any]:
        """Return the settings whose values differ from the defaults, by name."""
        return {name: value for name, value in asdict(self).items() if value != DEFAULTS[name]}

    def _check(self) -> None:
        """Check combinations of settings from different groups. Each group has already checked its own."""
        self._check_length()
        self._check_aux_spans()
        self._check_change_coef()
        self._check_adaptive_lr()
        self._check_objective()
        self._check_replay()
        self._check_style()

    def _check_length(self) -> None:
        if not self.interacts_total and not self.demonstrations:
            raise InputError("interacts_total must be at least 1, unless there are demonstrations to clone.")

    def _check_aux_spans(self) -> None:
        if self.has_aux_phase and self.nstep % self.aux_spans:
            raise InputError(
                f"aux_mbsize=1/{self.aux_spans} cannot cut nstep={self.nstep} into equal spans. "
                "Use 1/k for a k that divides nstep."
            )

    def _check_change_coef(self) -> None:
        if self.change_coef and self.encoder != "impala-peak":
            raise InputError("change_coef needs encoder=impala-peak. Set that encoder, or change_coef=0.")

    def _check_adaptive_lr(self) -> None:
        if self.adapts_lr and (
            self.objective != "ppo" or self.n_epoch_pi * self.nminibatch < 2 or not self.lr
        ):
            raise InputError(
                "lr_schedule=adaptive adjusts lr between PPO's updates. It needs objective=ppo, an lr "
                "above 0, and nminibatch or n_epoch_pi above 1."
            )

    def _check_objective(self) -> None:
        if self.objective == "ppo":
            return
        if unused := [name for name in self.non_default() if "ppo" in SETTINGS[name].needs]:
            # The error tells the user which values to set, since a setting that came from a
            # preset cannot be left out.
            defaults = " ".join(f"{name}={show(DEFAULTS[name])}" for name in unused)
            raise InputError(
                f"objective={self.objective} has no use for {', '.join(unused)}, which only PPO's loss "
                f"reads. Set {defaults}, or objective=ppo."
            )
        if self.objective == "vtrace" and not self.keeps_trajectories_whole:
            raise InputError(
                "objective=vtrace needs whole trajectories. "
                "Set minibatch_unit=trajectory, and nminibatch to num_envs or less."
            )

    def _check_replay(self) -> None:
        if self.replay_rollouts and (found := obstacles_to_replay(vars(self))):
            raise InputError(f"replay_rollouts does not work with {found[0]}. Set replay_rollouts=0.")

    def _check_style(self) -> None:
        """Reject style=amp without an extension, since the run would train without any style reward."""
        if self.env_name == "mimic" and (self.env_kwargs or {}).get("style") == "amp" and not self.extension:
            raise InputError(
                "style=amp needs an extension that computes the style reward. Use the amp preset."
            )


def obstacles_to_replay(settings: dict[str, Any]) -> list[str]:
    """Return the settings of a run that rule out training the value function on earlier rollouts."""
    obstacles = {
        # With a shared encoder, training the value function on old rollouts would also change the policy.
        "arch=shared": settings["arch"] == "shared",
        # The recurrent states stored with old rollouts would be out of date.
        "recurrent": settings["recurrent"] != "none",
        "last_action": settings["last_action"],
        "preempt": settings["preempt"],
    }
    return [name for name, is_set in obstacles.items() if is_set]
