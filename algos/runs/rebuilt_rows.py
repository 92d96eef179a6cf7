"""Old names, until their users have switched."""

from .warm_start.trained_rows import stored_config as stored_config
