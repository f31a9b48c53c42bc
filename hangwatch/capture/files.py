"""A process's descriptors, mappings and mounts, read without touching the files themselves,
whose file system may be the thing that hangs."""

from __future__ import annotations

import functools
import os
import re
from typing import NamedTuple

from hangwatch.capture import proc

_MAX_DESCRIPTORS = 4096
_NOT_DATA = ("/dev/", "/proc/", "/sys/", "/memfd:")
_MOUNT_NAMES = {"nfs": "NFS", "nfs4": "NFS", "lustre": "Lustre", "gpfs": "GPFS", "cifs": "SMB"}


class Descriptor(NamedTuple):
    number: int
    target: str
    flags: int
    position: int
    info: str

    @property
    def writes(self) -> bool:
        return self.flags & os.O_ACCMODE != os.O_RDONLY

    @property
    def is_data_file(self) -> bool:
        """Not a device, and not a log that is appended to or that takes the standard streams."""
        is_log = self.number <= 2 or self.flags & os.O_APPEND
        return self.target.startswith("/") and not self.target.startswith(_NOT_DATA) and not is_log

    @property
    def end(self) -> str | None:
        if self.target.startswith("pipe:"):
            return f"{'w' if self.writes else 'r'}:{self.target}"
        if "\nlock:" in self.info:  # Also true of a child that inherited the descriptor.
            return f"lock:{self.target}"
        return self.target if self.target.startswith("socket:") else None


class Mapping(NamedTuple):
    start: int
    stop: int
    inode: str
    path: str

    @property
    def semaphore(self) -> str | None:
        # Under spawn, each process has the semaphore at another address and by another name.
        return f"sem:{self.inode}" if self.path.startswith("/dev/shm/sem.") else None

    @property
    def is_data(self) -> bool:
        return not self.path.startswith(_NOT_DATA) and not re.search(r"\.so\b|/bin/", self.path)


def descriptors(pid: int) -> dict[int, Descriptor]:
    found = {}
    for number in proc.numbered(f"/proc/{pid}/fd")[:_MAX_DESCRIPTORS]:
        target = proc.link(f"/proc/{pid}/fd/{number}")
        info = "" if target.startswith("socket:") else proc.read(f"/proc/{pid}/fdinfo/{number}")
        head = re.match(r"pos:\s*(\d+)\nflags:\s*(\d+)", info)
        flags, position = (int(head[2], 8), int(head[1])) if head else (0, 0)
        found[number] = Descriptor(number, target, flags, position, info)
    return found


def being_written(pid: int) -> tuple[str, ...]:
    return tuple(
        sorted({d.target for d in descriptors(pid).values() if d.writes and d.is_data_file})
    )


def parse_mappings(text: str) -> list[Mapping]:
    rows = re.findall(r"^(\w+)-(\w+) \S+ \S+ (\S+ \d+) +(/.*)$", text, re.MULTILINE)
    return list(_as_mappings(tuple(rows)))


@functools.lru_cache(maxsize=8)  # A rank's forked workers all have the same.
def _as_mappings(rows: tuple[tuple[str, str, str, str], ...]) -> list[Mapping]:
    return [Mapping(int(a, 16), int(b, 16), inode, path) for a, b, inode, path in rows]


def mappings(pid: int) -> list[Mapping]:
    return parse_mappings(proc.read(f"/proc/{pid}/maps"))


def mapping_at(maps: list[Mapping], address: int) -> Mapping | None:
    return next((mapping for mapping in maps if mapping.start <= address < mapping.stop), None)


class Mount(NamedTuple):
    root: str
    point: str
    kind: str
    source: str
    options: str


def parse_mounts(mountinfo: str) -> list[Mount]:
    def unescape(text: str) -> str:
        return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), text)

    rows = re.findall(r"^\d+ \d+ \S+ (\S+) (\S+) .*? - (\S+) (\S*) (\S+)$", mountinfo, re.MULTILINE)
    return [Mount(*map(unescape, row)) for row in rows]


def describe_mount(mountinfo: str, path: str) -> str | None:
    """Such as "NFS mount /data from filer:/export"."""
    mounts = [
        m for m in parse_mounts(mountinfo) if f"{path}/".startswith(m.point.rstrip("/") + "/")
    ]
    if not mounts:
        return None
    mount = max(reversed(mounts), key=lambda m: len(m.point))
    name = "FUSE" if mount.kind.startswith("fuse") else _MOUNT_NAMES.get(mount.kind, mount.kind)
    if name == "NFS" and ".efs." in mount.source:
        name = "EFS"
    return f"{name} mount {mount.point} from {mount.source}"


def lock_holders(locks: str, waiter: int) -> tuple[str | None, tuple[int, ...]]:
    """The inode whose lock `waiter` wants, and the pids that took it, from /proc/locks."""
    rows = re.findall(r"^(\d+): +(-> )?\S+ +\S+ +\S+ +(-?\d+) \w+:\w+:(\d+) ", locks, re.MULTILINE)
    wanted = next((inode for _, waits, pid, inode in rows if waits and int(pid) == waiter), None)
    return wanted, tuple(int(pid) for _, waits, pid, inode in rows if inode == wanted and not waits)
