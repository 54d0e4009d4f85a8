"""Debian's arm64 Python and the aarch64 wheels of what is installed here, unpacked in a folder. It needs no root."""

import compileall
import importlib.metadata
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(sys.prefix, "arm64")
PYTHON = ROOT / "usr/bin/python3"
WHEELS = ROOT / "wheels"

COMPILED = ("jaxlib", "llvmlite", "ml_dtypes", "numba", "numpy", "scipy")
"""What the cases import that has machine code. The other packages are shared with this environment."""

PACKAGES = [WHEELS, Path(sysconfig.get_path("purelib"))]


def _unpack_python():
    with tempfile.TemporaryDirectory() as scratch:
        for folder in ("lists/partial", "archives/partial"):
            Path(scratch, folder).mkdir(parents=True)
        settings = {
            "APT::Architecture": "arm64",
            "APT::Architectures": "arm64",
            "APT::Sandbox::User": "root",
            "Debug::NoLocking": "true",
            "Dir::Cache": scratch,
            "Dir::State": scratch,
            "Dir::State::status": "/dev/null",
        }
        apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
        subprocess.run([*apt, "update"], check=True)
        download = ["install", "--download-only", "--no-install-recommends", "python3", "libstdc++6"]
        subprocess.run([*apt, *download], check=True)
        for package in Path(scratch, "archives").glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, ROOT], check=True)


def _unpack_wheels(requirements):
    version = PYTHON.resolve().name.removeprefix("python")
    platform = ["--python-platform", "aarch64-manylinux_2_28", "--python-version", version]
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps", "--only-binary", ":all:"]
    subprocess.run([*install, "--python", sys.executable, *platform, "--target", WHEELS, *requirements], check=True)


def _compile_bytecode():
    """This is far quicker here than under QEMU. What the cases never import is left out."""
    unused = re.compile(r"/(tests?|cuda|f2py)/|/scipy/(?!sparse|_lib|_external|[^/]*$)")
    for folder in (ROOT / "usr/lib", WHEELS):
        compileall.compile_dir(folder, rx=unused, quiet=2)


def prepare():
    """Unpack them, unless these versions are already there."""
    requirements = [f"{name}=={importlib.metadata.version(name)}" for name in COMPILED]
    stamp = ROOT / "requirements.txt"
    if stamp.exists() and stamp.read_text().split() == requirements:
        return
    shutil.rmtree(ROOT, ignore_errors=True)
    ROOT.mkdir()
    _unpack_python()
    _unpack_wheels(requirements)
    _compile_bytecode()
    stamp.write_text("\n".join(requirements))
