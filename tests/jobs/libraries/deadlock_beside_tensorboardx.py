# kinds = ["lock-deadlock"]
# state = "proven"
"""A meter takes its lock twice, while tensorboardX's thread waits for events to write."""

import threading

from tensorboardX import SummaryWriter

import hangwatch

lock = threading.Lock()
writer = SummaryWriter("logs")


def report(step):
    with lock:  # culprit
        writer.add_scalar("loss", 1 / step, step)


for step in range(1, 20):
    hangwatch.beat()
    writer.add_scalar("rate", 0.1, step)
    if step == 10:
        with lock:
            report(step)
