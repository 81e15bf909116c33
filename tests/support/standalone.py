"""Runs functions of a test's choosing in one long-lived process that cannot import Kernelgrove."""

import importlib
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

HIDE_KERNELGROVE = "import sys; sys.modules['kernelgrove'] = None"
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}


class Standalone:
    def __init__(self):
        code = f"{HIDE_KERNELGROVE}; sys.path.insert(0, sys.argv[1]); import standalone; standalone.serve()"
        command = [sys.executable, "-P", "-c", code, str(Path(__file__).parent)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, text=True, env=os.environ | ENVIRONMENT, **pipes)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()

    def call(self, module, function, *arguments):
        print(json.dumps([module, function, *map(str, arguments)]), file=self._process.stdin, flush=True)
        failure = json.loads(self._process.stdout.readline() or '"the process died"')
        assert failure is None, failure


def run_module(module, *arguments, cwd):
    """Like `python -m`, in a new process that cannot import Kernelgrove."""
    code = f"{HIDE_KERNELGROVE}; import runpy; runpy.run_module({module!r}, run_name='__main__')"
    command = [sys.executable, "-c", code, *arguments]
    result = subprocess.run(command, cwd=cwd, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def serve():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        module, function, *arguments = json.loads(line)
        failure = None
        try:
            getattr(importlib.import_module(module), function)(*arguments)
        except Exception:
            failure = traceback.format_exc()
        print(json.dumps(failure), file=replies, flush=True)
