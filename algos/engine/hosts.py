"""Several processes as one run: joining them, and what they must agree on. It loads JAX lazily."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from .errors import require
from .options import check_count

JOIN_SECONDS = 300


@dataclass(frozen=True)
class Hosts:
    """Several processes that train one model. Under srun or mpirun they are detected."""

    coordinator: str | None = None
    """HOST:PORT of process 0. The port has no authentication: keep it on a private network."""
    num_processes: int | None = None
    """How many there are. 1 turns the detection off."""
    process_id: int | None = None
    """This one's number, from 0."""
    host_timeout: int = 60
    """Seconds without a sign of one process after which the others fail."""

    def __post_init__(self) -> None:
        check_count("num_processes", self.num_processes, optional=True)
        check_count("process_id", self.process_id, least=0, optional=True)
        check_count("host_timeout", self.host_timeout)

    @property
    def several(self) -> bool:
        """Whether these settings or a launcher call for more than one process."""
        if self.num_processes is not None:
            return self.num_processes > 1
        counts = (
            os.environ.get(name, "1") for name in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")
        )
        return bool(self.coordinator or self.process_id) or any(count != "1" for count in counts)

    def join(self) -> None:
        """Waits for the other processes, if there are any. Call it before JAX computes anything."""
        if not self.several:
            return
        import jax

        launched = Hosts().several
        require(
            launched or None not in (self.coordinator, self.num_processes, self.process_id),
            "Without srun or mpirun, give all of --coordinator, --num-processes and --process-id.",
        )
        host, _, port = (self.coordinator or "detected:0").rpartition(":")
        require(
            host and port.isdecimal(), f"--coordinator must be HOST:PORT, not {self.coordinator!r}."
        )
        require(
            (self.process_id or 0) < (self.num_processes or sys.maxsize),
            f"--process-id counts from 0, so it must be below {self.num_processes}.",
        )
        if jax.distributed.is_initialized():
            return
        # JAX's preemption service would take SIGTERM from the run, which must save on it.
        jax.config.update("jax_enable_preemption_service", False)
        # By default the coordinator listens on every interface, even for a run on one machine.
        is_local = host in ("127.0.0.1", "localhost")
        jax.distributed.initialize(
            self.coordinator,
            self.num_processes,
            self.process_id,
            initialization_timeout=JOIN_SECONDS,
            heartbeat_timeout_seconds=self.host_timeout,
            shutdown_timeout_seconds=self.host_timeout,
            coordinator_bind_address=self.coordinator if is_local else None,
        )
        # The first collective has a short deadline, so it comes before any host loads data.
        greatest([0])


def several() -> bool:
    jax = sys.modules.get("jax")
    return bool(jax and jax.distributed.is_initialized() and jax.process_count() > 1)


def leads() -> bool:
    """Whether this is the one process that writes files and shows progress."""
    return not several() or sys.modules["jax"].process_index() == 0


def greatest(numbers: Sequence[int]) -> list[int]:
    """The greatest of each number over the hosts, and a barrier: all must call this together."""
    if not several():
        return list(numbers)
    import numpy as np
    from jax.experimental.multihost_utils import process_allgather

    return process_allgather(np.array(numbers, np.int32)).max(0).tolist()
