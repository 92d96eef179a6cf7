"""Old names, until their users have switched."""

from typing import Any

from ..runs.run_info import RunInfo
from .predict_clip import predict_clip, read_as_trained

export_masks = predict_clip


def _read(run: Any, data: str) -> Any:
    return read_as_trained(RunInfo.from_records(run.run_records).clips, data)  # type: ignore[arg-type]
