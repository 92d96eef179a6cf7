"""Old names, until their users have switched."""

from .s5_training import OptConfig as OptConfig
