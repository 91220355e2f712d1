"""Calls on GPU arrays, on the simulated GPU. tests/gpu has those for a real one."""

import os
import sys
from pathlib import Path

import pytest
from ranks import ALLFOLD, run


def on_simulator(*cases, **variables):
    folder = os.environ.get("ALLFOLD_TEST_SIMULATOR")
    if not folder:
        pytest.skip("needs the simulated GPU: run it through `cargo xtask test`")
    environment = (
        os.environ | {"LD_LIBRARY_PATH": folder, "XDG_CACHE_HOME": folder, "ALLFOLD_DEVICE": "gpu"} | variables
    )
    script = Path(__file__).with_name("simulated_gpu.py")
    assert run(ALLFOLD, "run", "-n", "2", sys.executable, script, *cases, env=environment) == ["passed"] * 2


def test_on_one_node():
    on_simulator("collectives", "one_sided", "disagreement", "ctrl_c")


def test_between_nodes():
    on_simulator("collectives", "one_sided", ALLFOLD_TRANSPORT="ucx", ALLFOLD_NETWORK="tcp")
