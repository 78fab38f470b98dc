"""Settings: their descriptions and limits, presets and config files. This package does not import torch."""

from ppg_mpi.config.groups import DEFAULTS, SETTINGS, read_settings
from ppg_mpi.config.settings import Config

__all__ = ["DEFAULTS", "SETTINGS", "Config", "read_settings"]
