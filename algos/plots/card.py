"""Old names, until their users have switched."""

from ..display.card import RunSummary

Facts = RunSummary
