"""MLflow and Weights & Biases as the `Service` of a `Tracker`.

Each library reads its address, project and credentials from its own environment variables.
Neither's global run is touched, so several runs can log at once.
"""

import html
import itertools
import json
import os
import re
import secrets
import time
from typing import Any, ClassVar

from ..errors import REQUEUE_STATUS, warn
from .tracker import Marks, Point, Service, Status
from .writers import valid_utf8


class Mlflow:
    title: ClassVar[str] = "MLflow"
    STATUS: ClassVar = {"finished": "FINISHED", "paused": "KILLED", "failed": "FAILED"}
    # The limits of one `log_batch` request, and of a key and a parameter's value.
    MOST_METRICS, MOST_PARAMS, LONGEST_KEY, LONGEST_VALUE = 1000, 50, 240, 6000

    def __init__(self, id: str | None, name: str | None, trains: bool) -> None:
        import mlflow

        self._client = mlflow.MlflowClient()
        found = self._find(id) if id else None
        self._run = found or self._client.create_run(self._experiment(), run_name=name)
        self.id: str = self._run.info.run_id
        self._params = dict(self._run.data.params)
        if trains:
            self._client.update_run(self.id, "RUNNING")
            self._client.set_tag(self.id, "status", "running")

    def _find(self, id: str) -> Any:
        from mlflow.exceptions import MlflowException

        try:
            if (run := self._client.get_run(id)).info.lifecycle_stage == "active":
                return run
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        warn(f"MLflow's run {id} was deleted or is in another store, so a new one is made.")
        return None

    def _experiment(self) -> str:
        from mlflow.exceptions import MlflowException

        if not (name := os.environ.get("MLFLOW_EXPERIMENT_NAME")):
            return os.environ.get("MLFLOW_EXPERIMENT_ID") or "0"
        if (found := self._client.get_experiment_by_name(name)) is None:
            try:
                return str(self._client.create_experiment(name))
            except MlflowException:  # another job may have made it in the meantime
                if (found := self._client.get_experiment_by_name(name)) is None:
                    raise
        return str(found.experiment_id)

    @staticmethod
    def spelt(tag: str) -> str:
        """Keys become paths, in the local store and among the artifacts."""
        parts = re.sub(r"[^/\w.\- ]", "_", tag[: Mlflow.LONGEST_KEY]).split("/")
        return "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)

    def marks(self) -> Marks:
        marks: Marks = {}
        for key in self._run.data.metrics:
            history = self._client.get_metric_history(self.id, key)
            last = max(history, key=lambda metric: (metric.step, metric.timestamp))
            point = Point("scalar", key, last.step, last.value)
            marks[point.key] = point.mark
        return marks

    def send(self, points: list[Point], settings: dict[str, Any], marks: Marks) -> None:
        from mlflow.entities import Metric

        client, now = self._client, int(time.time() * 1000)
        metrics = [Metric(p.tag, p.value, now, p.step) for p in points if p.kind == "scalar"]
        for start in range(0, len(metrics), self.MOST_METRICS):
            client.log_batch(self.id, metrics[start : start + self.MOST_METRICS], synchronous=True)
        self._send_settings(settings)
        for kind, tag, step, value in points:
            if kind == "text":
                client.log_text(self.id, value, f"text/{tag}/{step:08}.txt")
            elif kind == "image":
                client.log_image(self.id, value, f"images/{tag}/{step:08}.png")

    def _send_settings(self, settings: dict[str, Any]) -> None:
        """A parameter cannot change, so a later value, such as a longer budget, becomes a tag."""
        from mlflow.entities import Param, RunTag

        texts = {
            self.spelt(n): valid_utf8(str(v))[: self.LONGEST_VALUE] for n, v in settings.items()
        }
        pairs = iter(texts.items())
        while some := dict(itertools.islice(pairs, self.MOST_PARAMS)):
            known = self._params
            params = [Param(n, v) for n, v in some.items() if n not in known]
            tags = [RunTag(f"changed.{n}", v) for n, v in some.items() if known.get(n, v) != v]
            self._client.log_batch(self.id, params=params, tags=tags, synchronous=True)
            self._params = some | known

    def close(self, status: Status) -> None:
        self._client.set_tag(self.id, "status", status)
        self._client.set_terminated(self.id, self.STATUS[status])


class Wandb:
    title: ClassVar[str] = "Weights & Biases"
    EXIT_CODE: ClassVar = {"finished": 0, "paused": REQUEUE_STATUS, "failed": 1}
    # W&B's own step may only rise, and it drops what is logged at a step that it has closed.
    AXIS, MARKS = "global_step", "trainalgo_sent"
    SECONDS_TO_DISK, MOST_WAITS = 0.02, 150  # by default, a kill loses 15 seconds of its file

    def __init__(self, id: str | None, name: str | None, trains: bool) -> None:
        import wandb

        self.id = id or secrets.token_hex(8)
        self._run = wandb.init(
            id=self.id,
            name=None if id or os.environ.get("WANDB_NAME") else name,
            resume="allow" if id else None,
            reinit="create_new",
            settings=wandb.Settings(x_transaction_log_flush_interval=self.SECONDS_TO_DISK),
        )
        self._run.define_metric(self.AXIS, hidden=True)
        self._run.define_metric("*", step_metric=self.AXIS)
        if trains:
            self._run.summary["status"] = "running"

    @staticmethod
    def spelt(tag: str) -> str:
        return valid_utf8(tag)

    def marks(self) -> Marks | None:
        text = None if self._run.offline else self._run.summary.get(self.MARKS)
        return json.loads(text) if text else None

    def _as_logged(self, point: Point) -> Any:
        import wandb
        from PIL import Image

        if point.kind == "text":
            return wandb.Html(f"<pre>{html.escape(point.value)}</pre>", inject=False)
        # Given an array, `wandb.Image` may stretch its contrast.
        return wandb.Image(Image.fromarray(point.value)) if point.kind == "image" else point.value

    def send(self, points: list[Point], settings: dict[str, Any], marks: Marks) -> None:
        row: dict[str, Any] = {}
        for point in points:
            if row and (row[self.AXIS] != point.step or point.tag in row):
                self._run.log(row, commit=True)
                row = {}
            row |= {point.tag: self._as_logged(point), self.AXIS: point.step}
        if row:
            self._run.log(row, commit=True)
        self._run.summary[self.MARKS] = json.dumps(marks)
        if settings:
            clean = {n: valid_utf8(v) if isinstance(v, str) else v for n, v in settings.items()}
            self._run.config.update(clean, allow_val_change=True)
        if self._run.offline:
            self._wait_for_disk()

    def _wait_for_disk(self) -> None:
        """Another process writes the offline file, and the marks must not run ahead of it."""
        token = secrets.token_hex(4)
        self._run.summary["trainalgo_batch"] = token
        for _ in range(self.MOST_WAITS):
            time.sleep(self.SECONDS_TO_DISK)
            with open(self._run.settings.sync_file, "rb") as file:
                file.seek(max(file.seek(0, os.SEEK_END) - 2**16, 0))
                if token.encode() in file.read():
                    return

    def close(self, status: Status) -> None:
        self._run.summary["status"] = status
        if status == "paused":
            self._run.mark_preempting()
        self._run.finish(self.EXIT_CODE[status])


SERVICES: dict[str, type[Service]] = {"mlflow": Mlflow, "wandb": Wandb}
"""By the name that `writer=` takes, which is also that of the module and of the extra."""
