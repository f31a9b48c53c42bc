"""A trial daemonises a holder of its data in memory, which a later script tells to write it out."""

import multiprocessing
import os
import signal
import subprocess
import threading
import time

import hangwatch


def hold_data():
    os.setsid()
    told = threading.Event()
    signal.signal(signal.SIGHUP, lambda *_: told.set())
    told.wait()
    with open("features", "w") as features:
        features.write("features")
    os._exit(0)


def trial():
    holder = os.fork()
    if holder == 0:
        hold_data()
    subprocess.Popen(f"sleep 8; kill -HUP {holder}", shell=True, start_new_session=True)
    for _ in range(10):
        hangwatch.beat()
        time.sleep(0.1)


process = multiprocessing.get_context("fork").Process(target=trial)
process.start()
process.join()
print("trained", process.exitcode)
