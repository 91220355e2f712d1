"""Builds the checkout that this file is in: it needs Spack 1.0 or later."""

from pathlib import Path

from spack.package import Package, Prefix, Spec, depends_on, license, variant, version, which


class Allfold(Package):
    """Collectives, OpenSHMEM, distributed GEMM and Linpack on CPUs and GPUs."""

    git = Path(__file__).resolve().parents[6].as_uri()

    license("MIT OR Apache-2.0")
    version("main", branch="main")

    variant("cluster", default=True, description="Run on several nodes")

    depends_on("c", type="build")
    depends_on("rust@1.89:", type="build")
    # Both are loaded at run time, through the run path that Spack's compiler wrapper adds.
    depends_on("ucx@1.10:", when="+cluster")
    depends_on("pmix@2:", when="+cluster")

    def install(self, spec: Spec, prefix: Prefix) -> None:
        which("cargo", required=True)("xtask", "install", "--prefix", prefix)
