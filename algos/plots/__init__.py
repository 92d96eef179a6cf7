"""Figures and cards of a run. Matplotlib loads when the first figure is drawn."""
