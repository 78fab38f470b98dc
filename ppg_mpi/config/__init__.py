"""Settings: their meanings and limits, presets, config files, and what is derived from them. No torch."""

from ppg_mpi.config.settings import DEFAULTS, SETTINGS, Config, read_settings

__all__ = ["DEFAULTS", "SETTINGS", "Config", "read_settings"]
