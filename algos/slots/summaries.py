"""Old names, until their users have switched."""

from .tensorboard_pictures import write_pictures as write_pictures
