"""A setting of the C library that makes large training steps quicker on a CPU."""

import ctypes
import os
import platform

M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """Has glibc reuse large blocks. Call it before JAX starts its threads; results do not change.

    XLA allocates its scratch space anew for each dispatch. Above 32 MiB glibc maps and unmaps such
    a block every time, and touching fresh pages can take longer than the step's arithmetic. Only
    the main arena can hold a block of any size, hence the one arena.
    """
    if platform.libc_ver()[0] != "glibc" or any(name.startswith("MALLOC_") for name in os.environ):
        return
    for option, value in ((M_ARENA_MAX, 1), (M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, 2**31 - 1)):
        ctypes.CDLL(None).mallopt(option, value)
