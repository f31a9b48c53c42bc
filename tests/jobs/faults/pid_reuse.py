"""Gives a dead process's pid to a new one while the supervisor is not looking.

It runs as init of a pid namespace of its own, where it may choose the next pid.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

# Runs each line of its input, and prints the value.
JOB = """
import os, subprocess, sys, threading, time, hangwatch
def step():
    while True:
        hangwatch.beat()
        time.sleep(0.02)
hangwatch.beat()
threading.Thread(target=step, daemon=True).start()
for line in sys.stdin:
    print(eval(line), flush=True)
"""
TRAINER = "import hangwatch, time\nwhile True: hangwatch.beat(); time.sleep(0.02)"
CHOOSE = "__import__('pathlib').Path('/proc/sys/kernel/ns_last_pid').write_text('{}')"


def in_job(expression):
    print(expression, file=keeper.stdin, flush=True)
    return keeper.stdout.readline().strip()


def fresh_status():
    """One that the supervisor began to gather after this call."""
    seen = {}
    while len(seen) < 3:
        for path in Path("out").glob("*/peers/*.status.json"):
            status = json.loads(path.read_text())
            seen[status["serial"]] = status
        time.sleep(0.05)
    return status


def stranger_inherits():
    pid = int(in_job("(child := subprocess.Popen(['sleep', '600'])).pid"))
    fresh_status()
    supervisor.suspend()
    in_job("child.kill(), child.wait()")
    eval(CHOOSE.format(pid - 1))
    heir = subprocess.Popen(["sh", "-c", "sleep 600 & echo $!; wait"], stdout=subprocess.PIPE)
    assert heir.pid == pid
    child = psutil.Process(int(heir.stdout.readline()))
    supervisor.resume()
    keeper.stdin.close()
    status = keeper.wait()
    lives = child.is_running() and child.status() != psutil.STATUS_ZOMBIE
    return {"status": status, "heir lives": heir.poll() is None, "its child lives": lives}


def member_inherits():
    stranger = subprocess.Popen(["sleep", "600"])
    fresh_status()
    supervisor.suspend()
    stranger.kill()
    stranger.wait()
    eval(CHOOSE.format(stranger.pid - 1))
    pid = int(in_job(f"(child := subprocess.Popen([sys.executable, '-c', {TRAINER!r}])).pid"))
    assert pid == stranger.pid
    while len(os.listdir(f"/proc/{pid}/task")) < 2:  # its watchdog
        time.sleep(0.05)
    supervisor.resume()
    watched = any(row["pid"] == pid for row in fresh_status()["ranks"])
    in_job("child.kill(), child.wait()")
    keeper.stdin.close()
    return {"status": keeper.wait(), "heir was watched": watched}


command = ["hangwatch", "run", "--out=out", "--grace=0.2", "--", sys.executable, "-c", JOB]
keeper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
in_job("'ready'")
supervisor = next(c for c in psutil.Process(keeper.pid).children() if c.name() == "hangwatch")
print(json.dumps({"stranger": stranger_inherits, "member": member_inherits}[sys.argv[1]]()))
