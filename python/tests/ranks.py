"""Ways to run a test's ranks: as threads of this process, or as processes."""

import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import allfold

# Long enough for a machine under heavy load. It only keeps a broken test from hanging.
TIMEOUT = 300
ALLFOLD = Path(sys.executable).with_name("allfold")


def on_threads(size, body):
    """Runs `body(comm)` on each of `size` ranks, and returns the results. It shows that waits release the GIL."""
    id = allfold.unique_id()

    def as_rank(rank):
        with allfold.Communicator.join(id, rank, size, timeout=TIMEOUT) as comm:
            return body(comm)

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(as_rank, rank) for rank in range(size)]
    # The other ranks fail because the first one has aborted.
    errors = [future.exception() for future in futures if future.exception()]
    for error in sorted(errors, key=lambda error: getattr(error, "kind", None) == "Aborted"):
        raise error
    return [future.result() for future in futures]


def run(*command, status=0, **options):
    """Runs a command, checks its exit status, and returns the lines of its output, sorted."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=2 * TIMEOUT, check=False, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return sorted(done.stdout.splitlines())


def python(script):
    """The command that runs `script`."""
    return sys.executable, "-c", textwrap.dedent(script)


def on_processes(size, script, **options):
    return run(ALLFOLD, "run", "--keep-going", "-n", str(size), *python(script), **options)
