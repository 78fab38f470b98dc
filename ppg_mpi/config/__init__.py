"""Settings: their meanings and limits, presets, config files, and what is derived from them. No torch."""

from ppg_mpi.config.settings import BOOKKEEPING, DEFAULTS, Config, read_settings

__all__ = ["BOOKKEEPING", "DEFAULTS", "Config", "read_settings"]
