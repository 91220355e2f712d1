#!/bin/sh
# What `cargo xtask package` needs, what tests the packages and the playbook, and Python's checkers.
set -eu
export DEBIAN_FRONTEND=noninteractive
apt-get update --quiet=2
apt-get install --quiet=2 --no-install-recommends \
    binutils rpm cpio git ansible-core python3-apt python3-pip python3-venv environment-modules
python=$HOME/.cache/allfold/tools/python
python3 -m venv "$python"
"$python/bin/pip" install --quiet --disable-pip-version-check cargo-zigbuild==0.24.1 ziglang==0.15.2 maturin==1.17.3 uv ruff mypy
