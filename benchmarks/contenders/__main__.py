"""One contender's process. Its argument is the fields of a `Job`, as JSON."""

import importlib
import json
import sys

from contenders.job import Job

job = Job(**json.loads(sys.argv[1]))
importlib.import_module(f"contenders.{job.module}").train(job)
job.finish()
