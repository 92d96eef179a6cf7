"""How a run shows itself, from plain values. Matplotlib loads when the first figure is drawn.

An algorithm or a loaded run inherits `card.NotebookDisplay`, and describes itself as a
`RunSummary`. `card` turns that into a line or an HTML card, and `curves` its history into a figure.
`figures` makes every figure, also those of `plots/`, as a `notebook_figure.NotebookFigure`.
"""
