"""The lock of a run directory. The operating system releases it when its process ends."""

from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from sigmadice.errors import InputError
from sigmadice.io.manifest import STATE_DIRECTORY


def create_mutex(root: Path) -> BaseFileLock:
    """Create the lock that the processes of one run hold while they change its directory.

    Args:
        root: the run directory.

    Returns:
        A blocking lock, not yet acquired.
    """
    return FileLock(root / STATE_DIRECTORY / "mutex")


def acquire_run_lock(root: Path, run_id: str, part_index: int) -> tuple[BaseFileLock, bool]:
    """Lock a run directory. The caller holds the mutex.

    Args:
        root: the output directory.
        run_id: commands with the same `run_id` are parts of one run, and may work at the same time.
        part_index: the part that this command works on.

    Returns:
        The acquired lock, and whether another part is running.

    Raises:
        InputError: if another run, or the same part of this run, holds the directory.
    """
    lock_path = root / STATE_DIRECTORY / f"{run_id}-{part_index}.lock"
    is_shared = False
    for path in lock_path.parent.glob("*.lock"):
        try:
            with FileLock(path, timeout=0):
                pass
            path.unlink(missing_ok=True)
        except Timeout:
            if path == lock_path or not path.name.startswith(f"{run_id}-"):
                raise InputError(
                    f"{root}: another run is writing there; wait for it, or choose another output directory"
                ) from None
            is_shared = True
    lock = FileLock(lock_path, timeout=0, thread_local=False)
    lock.acquire()
    return lock, is_shared
