"""A FUSE file system that has stopped answering, as a dead NFS server does.

    with HungMount(sandbox.folder / "nfs") as mount:    # skips the test where it cannot be made
        mount.hang()
        job = sandbox.run(source, prefix=mount.prefix)

The mount lives in a private mount namespace, so only commands that start with `prefix` see it, and
the test itself cannot hang on it. They start in the parent of the mount point. Until `hang()` the
point is an ordinary folder, so a job can begin with storage that works.

| Access | Request left unanswered | The caller |
| --- | --- | --- |
| read or mmap of `nfs/data.bin` | READ | state D, killable |
| any other name in `nfs` | LOOKUP | state S; after SIGKILL state D, and unkillable |

`release()`, or the end of the block, fails the waiting calls and removes the mount.
"""

import contextlib
import ctypes
import os
import struct
import subprocess
import sys
import threading
from pathlib import Path

READABLE = "data.bin"
_LOOKUP, _GETATTR, _OPEN, _INIT = 1, 3, 14, 26
_FORGET, _READ, _INTERRUPT, _BATCH_FORGET = 2, 15, 36, 42
_ROOT, _FILE = 1, 2
_ENOSYS = -38
_FORCE_AND_DETACH = 3


class HungMount:
    def __init__(self, point):
        import pytest  # The server runs this file too, and should start at once.

        if not os.access("/dev/fuse", os.R_OK | os.W_OK) or os.geteuid() != 0:
            pytest.skip("needs root and /dev/fuse")
        self.point = Path(point).absolute()
        self.point.mkdir(parents=True, exist_ok=True)
        # It serves until its stdin closes, so it cannot outlive a test that was killed.
        self._server = subprocess.Popen(
            ["unshare", "--mount", "--propagation=private", sys.executable, __file__, self.point],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        if self._server.stdout.readline() != "ready\n":
            self.close()
            pytest.skip("may not mount FUSE in a mount namespace")
        enter = ["nsenter", "--mount", f"--target={self._server.pid}"]
        self.prefix = [*enter, "env", f"--chdir={self.point.parent}"]

    def hang(self):
        self._order("hang")

    def release(self):
        self._order("release")

    def close(self):
        with self._server:
            pass

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _order(self, word):
        print(word, file=self._server.stdin, flush=True)
        assert self._server.stdout.readline() == "done\n"


def _attributes(node):
    size, mode = (0, 0o40755) if node == _ROOT else (64 << 20, 0o100644)
    return struct.pack("6Q10I", node, size, *[0] * 7, mode, 1, 0, 0, 0, 4096, 0)


def _answer(opcode, node, body):
    """(error, reply), or None to leave the request waiting."""
    if opcode == _INIT:
        return 0, struct.pack("4I2HI", 7, 31, 131072, 0x40001, 16, 12, 65536).ljust(64, b"\0")
    if opcode == _LOOKUP and body.rstrip(b"\0") == READABLE.encode():
        return 0, struct.pack("4Q2I", _FILE, 0, 999, 999, 0, 0) + _attributes(_FILE)
    if opcode == _GETATTR:
        return 0, struct.pack("QII", 999, 0, 0) + _attributes(node)
    if opcode == _OPEN:
        return 0, bytes(16)
    if opcode in (_LOOKUP, _READ, _FORGET, _INTERRUPT, _BATCH_FORGET):
        return None
    return _ENOSYS, b""


def _serve(device):
    with contextlib.suppress(OSError):  # The mount is gone.
        while request := os.read(device, 1 << 18):
            _, opcode, unique, node = struct.unpack_from("IIQQ", request)
            if answer := _answer(opcode, node, request[40:]):
                error, reply = answer
                os.write(device, struct.pack("IiQ", 16 + len(reply), error, unique) + reply)


def _main(point):
    libc = ctypes.CDLL(None, use_errno=True)

    def hang():
        device = os.open("/dev/fuse", os.O_RDWR)
        options = f"fd={device},rootmode=40000,user_id=0,group_id=0,allow_other"
        if libc.mount(b"hang", point, b"fuse", 0, options.encode()):
            sys.exit(f"cannot mount: {os.strerror(ctypes.get_errno())}")
        threading.Thread(target=_serve, args=(device,), daemon=True).start()

    def release():
        libc.umount2(point, _FORCE_AND_DETACH)

    hang()  # a trial, so that a test can skip before it has started anything
    release()
    print("ready", flush=True)
    for line in sys.stdin:
        {"hang": hang, "release": release}[line.strip()]()
        print("done", flush=True)
    release()


if __name__ == "__main__":
    _main(os.fsencode(sys.argv[1]))
