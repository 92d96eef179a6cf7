"""Old names, until their users have switched."""

from ..display.figures import new_figure as new_figure
