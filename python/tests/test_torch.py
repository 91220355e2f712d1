"""The back end for torch.distributed. Importing PyTorch takes seconds, so each job has many cases."""

import sys
from pathlib import Path

from ranks import ALLFOLD, run

HERE = Path(__file__).parent


def test_collectives_and_training_give_gloo_s_results(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    said = run(*torchrun, "--nproc-per-node", "2", HERE / "torch_job.py")
    assert {f"rank 1: {case} passed" for case in ["ddp", "fsdp2", "dtensor", "pipeline"]} <= set(said)


def test_failures(tmp_path):
    assert run(ALLFOLD, "run", "--keep-going", "-n", "2", sys.executable, HERE / "torch_failures.py", tmp_path) == [
        "passed"
    ]
