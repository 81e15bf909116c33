"""Jobs for the tests of workers."""

import os
import subprocess
import time
from pathlib import Path

from kernelgrove.core.errors import BadInput


def refuse():
    raise BadInput("No such thing.")


def fail():
    import torch

    raise ValueError(f"odd weights {torch.tensor([0.123456, 0.654321])} and {[0.111111, 0.222222]}")


def crash():
    os.abort()


def start_daemon(marker):
    subprocess.Popen(["sh", "-c", f"sleep 600; : {marker}"], start_new_session=True)


def tick_in_child(file):
    subprocess.Popen(["sh", "-c", f"while true; do echo >> {file}; sleep 0.01; done"])
    while not Path(file).exists():
        time.sleep(0.01)


def announce_and_sleep(file, seconds):
    Path(file).touch()
    time.sleep(seconds)


class Tally:
    def __init__(self, total):
        self.total = total

    def add(self, amount):
        self.total += amount
        return self.total
