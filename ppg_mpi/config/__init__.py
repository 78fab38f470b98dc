"""Settings: their meanings and limits, presets, config files, and what is derived from them. No torch."""

from ppg_mpi.config.groups import DEFAULTS, SETTINGS, read_settings
from ppg_mpi.config.settings import Config

__all__ = ["DEFAULTS", "SETTINGS", "Config", "read_settings"]
