"""Values that were read off the clock. They differ in every process, so no identity has them."""

import datetime
import re
import time
from pathlib import PurePath
from typing import Any

AT_IMPORT = {clock: clock() for clock in (time.time, time.monotonic, time.perf_counter)}
SLACK_SECONDS = 600  # a program may have started this long before the import
LONGEST_NAME = 300


def _is_recent(value: float) -> bool:
    return any(at - SLACK_SECONDS <= value <= clock() for clock, at in AT_IMPORT.items())


def _names_the_time(text: str) -> bool:
    """Whether `text` holds a recent time, as in "run-20240131-0915" or in Unix seconds."""
    digits = re.sub(r"\D", "", text)
    if len(digits) < 6 or len(text) > LONGEST_NAME:
        return False
    ends = (AT_IMPORT[time.time], time.time())
    moments = [end - ago for end in ends for ago in range(-60, SLACK_SECONDS, 60)]
    stamps = {
        time.strftime("%d%H%M", zone(at))
        for at in moments
        for zone in (time.localtime, time.gmtime)
    }
    seconds = re.findall(r"(?<!\d)\d{10}(?!\d)", text)
    return any(stamp in digits for stamp in stamps) or any(_is_recent(int(s)) for s in seconds)


def is_clock_reading(value: Any) -> bool:
    """Whether `value` looks like a timer's start, or like a name made from the present time."""
    if isinstance(value, str | PurePath):
        return _names_the_time(str(value))
    if isinstance(value, datetime.datetime):
        value = value.timestamp() if value.microsecond else None
    # A small or a round number is more likely a setting, even if a young clock has passed it.
    is_precise = isinstance(value, float) and value > 10 and round(value, 3) != value
    return is_precise and _is_recent(value)
