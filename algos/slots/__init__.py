"""Slot attention on videos and stills: training, scores, pictures and segmenting."""
