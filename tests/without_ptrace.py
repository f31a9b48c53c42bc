"""Runs a command as an ordinary user, with ptrace and process_vm_readv denied by seccomp."""

import ctypes
import errno
import os
import platform
import struct
import sys

NOBODY = 65534
DENIED = {"x86_64": (101, 310), "aarch64": (117, 270)}
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000 | errno.EPERM
_SET_NO_NEW_PRIVS, _SET_SECCOMP, _FILTER = 38, 22, 2

if __name__ == "__main__":
    first, second = DENIED[platform.machine()]
    rules = [(_LOAD, 0, 0, 0), (_JUMP_IF_EQUAL, 2, 0, first), (_JUMP_IF_EQUAL, 1, 0, second)]
    rules += [(_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _FAIL)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
    assert prctl(_SET_SECCOMP, _FILTER, struct.pack("HP", len(rules), ctypes.addressof(code))) == 0
    command = sys.argv[1:]
    if os.geteuid() == 0:
        # Python may live in root's home. Passing through folders is the one privilege kept.
        search = "-all,+dac_read_search"
        user = [f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        user.append("--securebits=+no_setuid_fixup")  # or access() would ignore that privilege
        command = ["setpriv", *user, f"--inh-caps={search}", f"--ambient-caps={search}", *command]
    os.execvp(command[0], command)
