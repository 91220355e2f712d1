"""What the wheel has beside the Python package, and the examples of the manual."""

import os
import re
import shutil
import sys
from pathlib import Path

from ranks import ALLFOLD, on_processes, python, run

PREFIX, CHECKOUT = Path(sys.prefix, "opt/allfold"), Path(__file__).parents[2]

LOADED = """
    import ctypes, os
    ctypes.CDLL(None).ncclAllReduce, ctypes.CDLL(None).pdgemm_
    print(*{line.split(None, 5)[5] for line in open("/proc/self/maps") if "/lib/allfold/" in line}, sep="", end="")
    print("~" + os.environ["LD_PRELOAD"].rpartition(":")[2])
"""


def test_exec_preloads_the_drop_ins_from_any_prefix(tmp_path):
    moved = tmp_path / "with a space"
    shutil.copytree(PREFIX / "lib/allfold", moved / "lib/allfold")
    (moved / "bin").mkdir()
    shutil.copy(PREFIX / "bin/allfold", moved / "bin")
    (tmp_path / "link").symlink_to(moved / "bin/allfold")
    for command, prefix in [(ALLFOLD, PREFIX), (tmp_path / "link", moved)]:
        said = run(command, "exec", *python(LOADED), env=os.environ | {"LD_PRELOAD": "libm.so.6"})
        libraries = [str(prefix.resolve() / "lib/allfold/lib" / name) for name in ["libnccl.so.2", "libpxgemm.so.1"]]
        assert said == [*libraries, "~libm.so.6"]

    run(ALLFOLD, "exec", "sh", "-c", "exit 7", status=7)
    run(ALLFOLD, "exec", tmp_path / "missing", status=127)
    shutil.rmtree(moved / "lib")
    said = run("sh", "-c", '! "$0" exec true 2>&1', moved / "bin/allfold")
    assert "has no libnccl.so.2" in said[0]


def test_a_c_program_builds_with_the_headers_and_wrappers(tmp_path):
    source = "#include <shmem.h>\n#include <nccl.h>\n#include <stdio.h>\nint main(void) { int version; shmem_init();\n"
    source += 'printf("%d %d\\n", shmem_n_pes(), ncclGetVersion(&version)); shmem_finalize(); }'
    (tmp_path / "main.c").write_text(source)
    commands = PREFIX / "lib/allfold/bin"
    run(commands / "oshcc", "main.c", "-lnccl", cwd=tmp_path)
    assert run(commands / "oshrun", "-np", "2", "./a.out", cwd=tmp_path) == ["2 0"] * 2
    assert any("Usage: xhpl" in line for line in run(commands / "xhpl", "--help"))


def test_the_stubs_match_the_module(tmp_path):
    # Without this, mypy would read all of PyTorch's source.
    (tmp_path / "mypy.ini").write_text("[mypy]\n[mypy-torch.*]\nfollow_imports = skip\n")
    run(sys.executable, "-m", "mypy.stubtest", "--mypy-config-file", "mypy.ini", "allfold._native", cwd=tmp_path)


def examples(page):
    """The Python examples that need neither PyTorch nor a GPU."""
    blocks = re.findall(r"```python\n(.*?)```", (CHECKOUT / page).read_text(), re.DOTALL)
    return [block for block in blocks if not re.search(r"\btorch\b|cupy", block)]


def test_the_readme_s_example():
    [example] = examples("README.md")
    assert on_processes(3, example) == [f"rank {rank} of 3 has [6.]" for rank in range(3)]


def test_the_manual_s_examples():
    blocks = examples("docs/python.md")
    assert len(blocks) >= 4
    on_processes(3, "\n".join(blocks))
