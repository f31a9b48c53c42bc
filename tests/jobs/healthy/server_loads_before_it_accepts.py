# flags = "--timeout=2"
"""A child computes before it accepts, as a fork server does while it imports the script."""

import multiprocessing
import socket
import time

import hangwatch

mp = multiprocessing.get_context("fork")


def serve():
    deadline = time.monotonic() + 9
    while time.monotonic() < deadline:
        pass
    listener.accept()[0].sendall(b"ready")


hangwatch.beat()
with socket.socket(socket.AF_UNIX) as listener:
    listener.bind("server")
    listener.listen()
    mp.Process(target=serve).start()
with socket.socket(socket.AF_UNIX) as client:
    client.connect("server")
    client.recv(5)
