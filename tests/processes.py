"""Running code in a Python process of its own."""

import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parent.parent
PRELUDE = """
import os, sys, threading
import numpy as np

def check(size=3_000_000):
    import fastk as fk
    fk.set_num_threads(fk.get_num_threads())  # So they start at once.
    a = np.arange(size, dtype=np.int32) % 1000
    assert (fk.mul(a, a) == a * a).all() and fk.argmax(a) == 999

def in_child(function):
    if not (pid := os.fork()):
        try:
            function()
            os._exit(0)
        finally:
            import traceback
            traceback.print_exc()
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0
"""


def start(*arguments, **environment):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, arguments)], cwd=ROOT, env=os.environ | environment, **pipes)


def finish(process, timeout=90):
    """Its output. It must succeed, and a hang fails."""
    try:
        output, errors = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0, f"status {process.returncode}\n{output[-3000:]}\n{errors[-3000:]}"
    return output


def python(*arguments, **environment):
    return finish(start(*arguments, **environment))


@contextmanager
def busy():
    """Two spinning processes for each CPU."""
    spinning = [start("-uSc", "print()\nwhile True: pass") for _ in range(2 * os.cpu_count())]
    try:
        for each in spinning:
            each.stdout.readline()
        yield
    finally:
        for each in spinning:
            each.kill()
            each.communicate()


def script(code, **environment):
    """`code` may use `check` and `in_child`."""
    return python("-c", PRELUDE + textwrap.dedent(code), **environment)
