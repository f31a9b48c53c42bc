"""After training, the job keeps its weights in memory for a notebook to read, until Ctrl-C."""

import ctypes
import os
import threading

import hangwatch

for _ in range(10):
    hangwatch.beat()
weights = ctypes.CDLL(None).memfd_create(b"weights", 0)  # conda's Python has none in os
os.write(weights, b"weights")
try:
    print("the weights are shared; press Ctrl-C after 18 s", flush=True)
    threading.Event().wait()
except KeyboardInterrupt:
    os.close(weights)
    print("released")
