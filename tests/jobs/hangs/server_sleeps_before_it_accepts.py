# kinds = ["stall"]
"""A child of the job has the listening socket, and never gets as far as accepting."""

import multiprocessing
import socket
import time

import hangwatch


def serve():
    time.sleep(30_000)  # culprit
    listener.accept()[0].sendall(b"ready")


hangwatch.beat()
with socket.socket(socket.AF_UNIX) as listener:
    listener.bind("server")
    listener.listen()
    multiprocessing.get_context("fork").Process(target=serve).start()
with socket.socket(socket.AF_UNIX) as client:
    client.connect("server")
    client.recv(5)
