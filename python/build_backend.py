"""The build back end (PEP 517) behind `pip install` of a checkout or a git URL.

maturin alone would build only the extension module. `cargo xtask wheel` also builds the command and the drop-in
libraries, and then has maturin pack them all.
"""

import shutil
import subprocess
import tempfile
from pathlib import Path


def build_wheel(wheel_directory: str, config_settings: object = None, metadata_directory: object = None) -> str:
    if shutil.which("cargo") is None:
        raise SystemExit(
            "building allfold needs Rust 1.89 or later, and cargo is not on the path: see https://rustup.rs"
        )
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["cargo", "xtask", "wheel", "--output", folder], check=True)
        [wheel] = Path(folder).glob("*.whl")
        shutil.copy(wheel, wheel_directory)
    return wheel.name


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    import maturin

    # maturin requires the folder that pyproject.toml names, though a source archive has nothing from it.
    Path("target/wheel-data").mkdir(parents=True, exist_ok=True)
    return str(maturin.build_sdist(sdist_directory))
