"""JAX's persistent compilation cache, in a private folder of bounded size."""

import contextlib
import os
from pathlib import Path

from trainalgo.data.files.cache import cache_folder

from .engine.errors import ConfigError, require

MOST_BYTES = 1 << 30


def enable_compilation_cache(folder: str | os.PathLike[str] | None = None) -> Path | str:
    """Keeps compiled programs on disk for later processes, and returns where.

    It changes JAX's settings for the whole process. The default folder is the one that JAX was
    already given, as by `JAX_COMPILATION_CACHE_DIR`, or else `~/.cache/trainalgo/compiled`.
    """
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    used = jax.config.values["jax_compilation_cache_dir"]
    if folder is not None or not used:
        used = cache_folder(os.fspath(folder or ""), "compiled").absolute()
        _make_private(used)
        _prune(used)
        jax.config.update("jax_compilation_cache_dir", str(used))
        compilation_cache.reset_cache()  # JAX looks at the setting once, at its first compilation
    # By default JAX skips what compiles in under a second, which is most of a short job.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    return used


def _make_private(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError as error:
        raise ConfigError(
            f"Compiled programs cannot be kept in {folder}: {error.strerror}. Choose another."
        ) from error
    require(
        os.access(folder, os.W_OK), f"{folder} is read-only. Keep compiled programs in another."
    )
    require(
        os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o022),
        f"Others can write to {folder}, and the programs in it would be run as yours. Use a folder "
        "that you own, with `chmod 700`.",
    )


def _prune(folder: Path) -> None:
    """Drops the entries that were read longest ago. JAX's own limit slows every write."""
    with contextlib.suppress(FileNotFoundError):  # another process is pruning too
        entries = [(path.stat(), path) for path in folder.glob("jit*-cache")]
        total = 0
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_atime):
            total += status.st_size
            # A full disk leaves empty entries, which JAX would never replace.
            if total > MOST_BYTES or not status.st_size:
                path.unlink()
