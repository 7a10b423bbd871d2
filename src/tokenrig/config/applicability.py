"""The settings that each engine takes, for the modules that still import them from here."""

from tokenrig.config.settings import ENGINE_SETTINGS

TAKES = ENGINE_SETTINGS
