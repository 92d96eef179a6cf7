"""Evaluating an algorithm that has not run yet, on a folder that holds its run."""

import itertools
from pathlib import Path
from typing import Any

from ..algorithm.interface import Algorithm
from ..errors import DifferentRun
from ..run_state import RunState
from ..step.trees import Tree, same_leaves
from .admission import Admission
from .checkpoints import CheckpointFolder
from .fresh_start import is_due
from .identity import first_weights
from .locations import open_folder
from .run_directory import numbered, policy_of


class SavedRun:
    """Finds the checkpoint that `run()` would resume, without locking or changing anything."""

    def __init__(self, algo: Algorithm, run: RunState) -> None:
        self._algo, self._run, self._admission = algo, run, Admission(algo, run)
        # The latest search: what was asked, the first weights, and the checkpoint that was found.
        self._known: tuple[Any, Tree, dict[str, Any] | None] | None = None

    def find(self) -> dict[str, Any] | None:
        logdir = self._algo.logdir
        if not (logdir and (listing := CheckpointFolder(folder := open_folder(logdir)).listing())):
            return None
        if is_due(folder, self._algo.checkpoints.restart):
            return None
        self._admission.ask(True, [], {})
        question, weights, known = self._admission.question, first_weights(self._run), self._known
        key = (listing, question.settings, question.code)
        if not (known and known[0] == key and same_leaves(known[1], weights)):
            known = self._known = key, weights, self._search(logdir)
        return known[2]

    def _search(self, first: Path) -> dict[str, Any] | None:
        self._admission.identify(trace=list)  # nothing is traced before `run`
        for logdir in itertools.chain([first], numbered(first)):
            if (saved := CheckpointFolder(open_folder(logdir)).load()) is None:
                break
            if self._run.train.weights_given and not self._admission.starts_like(saved):
                break  # weights that the user gave are evaluated, rather than another run's
            try:
                self._admission.admit(logdir, saved, before_run=True)
            except DifferentRun:
                if policy_of(self._algo.checkpoints) != "new":
                    raise
            else:
                return saved
        return None
