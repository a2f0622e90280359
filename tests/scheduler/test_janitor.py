import subprocess
import sys

import psutil

from tests.support.bench import until
from tests.support.nodes import alive

DRIVER = """
import os, pathlib, subprocess, sys
from orchestrator.scheduler.janitor import janitor
def start(**options):
    print(subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL, **options).pid, flush=True)
start()
with janitor(pathlib.Path(sys.argv[1]), ()):
    start(cwd=sys.argv[1])
    os.kill(os.getpid(), 9)
"""


async def test_it_ends_what_was_started_just_before_the_kill_and_spares_all_else(scratch):
    with subprocess.Popen(["sleep", "600"], cwd=scratch) as visitor:
        argv = [sys.executable, "-c", DRIVER, scratch]
        ran = subprocess.run(argv, stdout=subprocess.PIPE, start_new_session=True)
        inherited, newest = map(int, ran.stdout.split())
        others = [psutil.Process(inherited), psutil.Process(visitor.pid)]
        try:
            await until(lambda: not scratch.exists())
            await until(lambda: not alive(p for p in psutil.process_iter() if p.pid == newest), 10)
            assert alive(others) == others
        finally:
            for process in alive(others):
                process.kill()
