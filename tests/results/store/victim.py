"""A stored run that kills itself at the n-th of its writes: `python -m ... PATH N SPARED`.

Data is half written when it dies. SPARED, if 1, makes it die just after that write instead.
"""

import itertools
import os
import pathlib
import signal
import sys

from leapjet.results import storage
from tests.fitting import fit, grouped

ARGUMENTS = {"draws": 90, "tune": 60, "chains": 2, "discard_tuned_samples": False}


def write_often(change=setattr):
    change(storage, "KEEP_SECONDS", 0.0)
    change(storage, "BLOCK_BYTES", 8 * 2 * 15 * 30)


def main(path, number, spared):
    replace, count = pathlib.Path.replace, itertools.count()

    def deadly(self, target):
        if path not in str(target) or next(count) < number:
            return replace(self, target)
        if spared:
            replace(self, target)
        else:
            os.truncate(self, self.stat().st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)

    pathlib.Path.replace = deadly
    write_often()
    fit(grouped(), store=path, **ARGUMENTS)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
