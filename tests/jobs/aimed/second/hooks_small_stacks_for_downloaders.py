"""The job gives threads the smallest stack, since it starts many, and waits for a slow download."""

import sys
import threading
import time

import hangwatch

threading.stack_size((32 if sys.version_info < (3, 14) else 64) << 10)  # near the least allowed
for _ in range(20):
    hangwatch.beat()
    time.sleep(0.02)
downloaders = [threading.Thread(target=time.sleep, args=(8,)) for _ in range(4)]
for downloader in downloaders:
    downloader.start()
for downloader in downloaders:
    downloader.join()
hangwatch.beat()
print("downloaded", len(downloaders))
