"""Runs the current script as two ranks, so that it can check how each process ends."""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

SECONDS = 90


@dataclass
class Ending:
    status: int
    output: str


def run_two_ranks(**variables: str) -> list[Ending]:
    """Each rank gets RANK, and in SCRATCH a folder that both share. Fails unless both used allfold."""
    with tempfile.TemporaryDirectory() as scratch:
        logs = [Path(scratch, f"rank-{rank}.log") for rank in range(2)]
        ranks = []
        for rank, log in enumerate(logs):
            environment = {**os.environ, **variables, "RANK": str(rank), "SCRATCH": scratch, "NCCL_DEBUG": "INFO"}
            with log.open("w") as output:
                command = [sys.executable, "-u", *sys.argv]
                ranks.append(subprocess.Popen(command, env=environment, stdout=output, stderr=output))
        deadline = time.monotonic() + SECONDS
        while time.monotonic() < deadline and any(process.poll() is None for process in ranks):
            time.sleep(0.1)
        for process in ranks:
            process.kill()
        endings = [Ending(process.wait(), log.read_text()) for process, log in zip(ranks, logs)]
    for rank, ending in enumerate(endings):
        print(f"Rank {rank} ended with status {ending.status}:\n{ending.output}", flush=True)
    assert all("This is allfold" in ending.output for ending in endings), "a rank did not use allfold"
    return endings
