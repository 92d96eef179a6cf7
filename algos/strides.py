"""Old names, until their users have switched."""

from .s5_training import strided_scores as strided_scores
