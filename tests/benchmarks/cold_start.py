"""The least that a user's script does: `cold_start CONTESTANT FD`.

It writes a line at its first result and another when it is idle, and ends when its input does.
"""

import os
import sys

from tests.benchmarks import closures, contestants
from tests.benchmarks.stage import check, muster


def main(name, fd):
    contestant = contestants.start(name)
    try:
        answer = contestant.result(contestant.submitter(closures.increment)(1))
        check(answer == 2, "the first result is wrong")
        os.write(int(fd), b"\n")
        muster(contestant)
        os.write(int(fd), b"\n")
        sys.stdin.read()
    finally:
        contestant.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
