"""Private staging directories. Each is locked while in use, so a later run can delete those of killed runs."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

LOCK_FILE = "unlearn-staging.lock"


@contextmanager
def open_staging_directory(parent: Path, prefix: str) -> Iterator[Path]:
    """Yield an empty directory with mode 700. The caller may rename it; whatever remains is deleted on exit."""
    root = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    try:
        with FileLock(root / LOCK_FILE):
            (staging := root / "content").mkdir(mode=0o700)
            yield staging
    finally:
        shutil.rmtree(root, ignore_errors=True)


def remove_stale_staging(parent: Path, prefix: str) -> None:
    """Delete the unlocked staging directories in `parent`. One without a lock file must begin with `prefix`."""
    for root in parent.glob(".*partial-*/"):
        # OSError covers a held lock, and a directory of another user.
        with suppress(OSError):
            if not root.is_symlink() and (root.name.startswith(prefix) or (root / LOCK_FILE).exists()):
                with FileLock(root / LOCK_FILE).acquire(blocking=False):
                    shutil.rmtree(root)
