"""A small file system in memory, which a test can fill."""

import errno
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.missing import skip_or_fail


class Disk:
    def __init__(self, folder):
        self.folder, self._ballast = folder, folder / "ballast"

    def fill(self, names_too=False):
        """`names_too`: not even an empty file or a folder fits, as on most file systems."""
        assert self.folder.is_mount()
        self._ballast.mkdir(exist_ok=True)
        with _until_full(), (self._ballast / "blocks").open("ab", buffering=0) as file:
            while True:
                file.write(bytes(1 << 20))
        if names_too:
            with _until_full():
                for number in itertools.count():
                    (self._ballast / str(number)).touch()

    def free(self):
        shutil.rmtree(self._ballast, ignore_errors=True)


@contextmanager
def _until_full():
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise


@contextmanager
def small_disk(size="64m", files=4000):
    """Its path is short enough to serve as a sweep's TMPDIR."""
    if sys.platform != "linux" or os.geteuid() != 0:
        skip_or_fail("it needs root on Linux, to mount a small disk")
    folder = Path(tempfile.mkdtemp(prefix="orc-", dir="/tmp"))
    try:
        options = f"size={size},nr_inodes={files},mode=711"
        subprocess.run(["mount", "-t", "tmpfs", "-o", options, "small", folder], check=True)
        try:
            yield Disk(folder)
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)  # and all that is mounted below it
    finally:
        folder.rmdir()
