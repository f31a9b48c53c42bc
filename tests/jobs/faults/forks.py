"""forks.py THREADS EACH: forks from that many threads, or with 0 from the main thread alone."""

import os
import sys
import threading
import warnings

import hangwatch

threads, each = map(int, sys.argv[1:])
statuses = []


def fork_often():
    for _ in range(each):
        child = os.fork()
        if child == 0:
            hangwatch.beat()
            os._exit(0)
        statuses.append(os.waitpid(child, 0)[1])
        hangwatch.beat()


hangwatch.beat()
if threads:
    # From 3.12 on, Python warns of the job's own threads with or without hangwatch.
    warnings.filterwarnings("ignore", r"This process .* is multi-threaded")
    forkers = [threading.Thread(target=fork_often) for _ in range(threads)]
    for forker in forkers:
        forker.start()
    for forker in forkers:
        forker.join()
else:
    fork_often()
print(statuses.count(0), "children ended well")
