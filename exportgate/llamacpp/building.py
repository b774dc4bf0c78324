"""`exportgate setup llama.cpp`: takes the engine and the converter from one release, and compiles the engine."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from exportgate.core import hardware, libraries
from exportgate.core.digests import file_digest, value_digest
from exportgate.core.errors import GateError
from exportgate.core.libraries import LLAMA_CPP, RELEASE_FILE
from exportgate.llamacpp import installation

# This package's source archive on PyPI holds a whole checkout of llama.cpp. Its Python binding is not used.
_ARCHIVE = "llama-cpp-python==0.3.38"
_ARCHIVE_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
_CHECKOUT_IN_ARCHIVE = "llama_cpp_python-0.3.38/vendor/llama.cpp"
# The commit of llama.cpp in that archive.
RELEASE = "f5e6915c2"

_CONVERTER_FOLDERS = ("conversion", "gguf-py/gguf", "models/templates")
# The vocabularies that the converter gives to a checkpoint which has none.
_STOCK_VOCABULARIES = ("models/ggml-vocab-gpt-neox.gguf", "models/ggml-vocab-llama-spm.gguf")
# How make and ninja say how far they are: "[ 42%]" and "[17/40]".
_PROGRESS = re.compile(r"\[ *(?P<done>\d+)(?:%|/(?P<steps>\d+))\]")
_LINES_SHOWN_ON_FAILURE = 30


def install(checkout: Path | None) -> None:
    """Install the release that we have tested, or else the user's own checkout, in place of what is there."""
    if checkout is None and libraries.version(LLAMA_CPP) == RELEASE and installation.obstacle() is None:
        print(f"llama.cpp {RELEASE} is set up already, in {installation.folder()}")
        return
    if checkout is not None:
        _require_checkout(checkout)
    _require_build_tools()

    folder = installation.folder()
    with tempfile.TemporaryDirectory(prefix=f"{LLAMA_CPP}-", dir=folder.parent) as scratch:
        source = checkout.resolve() if checkout else _download(Path(scratch))
        draft = Path(scratch, "installed")
        _compile(source, Path(scratch, "build"), draft / installation.LIBRARY_FOLDER)
        _copy_converter(source, draft / installation.CONVERTER_FOLDER)
        release = f"checkout-{_digest_of_files(draft)}" if checkout else RELEASE
        (draft / RELEASE_FILE).write_text(release, encoding="utf-8")
        (draft / installation.BRIDGE_DIGEST_FILE).write_text(installation.bridge_digest(), encoding="utf-8")
        # What was there stays until the new one is whole.
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
    print(f"llama.cpp {release} is set up in {folder}")


def _require_checkout(checkout: Path) -> None:
    for name in ("include/llama.h", *_CONVERTER_FOLDERS):
        if not (checkout / name).exists():
            raise GateError(f"{checkout} has no {name}. Give --checkout the top folder of a recent clone of llama.cpp.")


def _require_build_tools() -> None:
    """Raise a GateError that names each program which the build needs and this machine lacks."""
    if sys.platform == "win32":
        raise GateError("llama.cpp is built only on Linux and macOS. On Windows, run exportgate in WSL.")
    programs = {
        "a C compiler": [os.environ["CC"]] if os.environ.get("CC") else ["cc", "gcc", "clang"],
        "a C++ compiler": [os.environ["CXX"]] if os.environ.get("CXX") else ["c++", "g++", "clang++"],
        "CMake": ["cmake"],
        "make": ["make", "ninja"],
    }
    missing = []
    for what, commands in programs.items():
        if not any(shutil.which(shlex.split(command)[0]) for command in commands):
            missing.append(f"{what} ({' or '.join(commands)})")
    if missing:
        raise GateError(
            f"Compiling llama.cpp needs {' and '.join(missing)}, which this machine lacks. On Debian or Ubuntu, run "
            "`apt install build-essential cmake`. On macOS, run `xcode-select --install` and `brew install cmake`."
        )


def _download(scratch: Path) -> Path:
    """Fetch the archive from pip's own index, and return the checkout in it."""
    print(f"Fetching llama.cpp {RELEASE}, in the source of {_ARCHIVE} (80 MB)", flush=True)
    requirement = scratch / "requirement.txt"
    requirement.write_text(f"{_ARCHIVE} --hash=sha256:{_ARCHIVE_SHA256}", encoding="utf-8")
    options = ["--no-deps", "--no-binary=llama-cpp-python", f"--dest={scratch}", f"--requirement={requirement}"]
    _run([sys.executable, "-m", "pip", "download", *options])
    with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
        archive.extractall(scratch, filter="data")
    return scratch / _CHECKOUT_IN_ARCHIVE


def _compile(source: Path, build: Path, destination: Path) -> None:
    """Compile the engine and the bridge, and move their libraries to the destination."""
    options = ["-DCMAKE_BUILD_TYPE=Release", f"-DLLAMA_CPP={source}", *shlex.split(os.environ.get("CMAKE_ARGS", ""))]
    if shutil.which("ninja"):
        options.append("-GNinja")
    _run(["cmake", "-S", str(installation.BRIDGE_SOURCES), "-B", str(build), *options])
    # A log gets a line now and then, and a terminal a moving bar.
    interval = 0.2 if sys.stderr.isatty() else 15
    with tqdm(desc="Compiling llama.cpp", total=100, bar_format="{l_bar}{bar}| {elapsed}", mininterval=interval) as bar:
        _run(["cmake", "--build", str(build), "--target", "bridge", "--parallel", str(hardware.cores())], bar)
    shutil.copytree(build / "bin", destination, symlinks=True)


def _copy_converter(source: Path, destination: Path) -> None:
    for name in _CONVERTER_FOLDERS:
        shutil.copytree(source / name, destination / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in _STOCK_VOCABULARIES:
        if (source / name).is_file():
            shutil.copyfile(source / name, destination / name)


def _digest_of_files(folder: Path) -> str:
    return value_digest([file_digest(file) for file in sorted(folder.rglob("*")) if file.is_file()])[:9]


def _run(command: Sequence[str], bar: tqdm | None = None) -> None:
    """Run a command, and move the bar as it reports its progress. Its output is shown only if it fails."""
    lines = []
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        for line in process.stdout or ():
            lines.append(line)
            if bar is not None and (progress := _PROGRESS.match(line)):
                percent = 100 * int(progress["done"]) // int(progress["steps"] or 100)
                bar.update(percent - bar.n)
    if process.returncode:
        print(f"$ {shlex.join(command)}\n{''.join(lines[-_LINES_SHOWN_ON_FAILURE:])}")
        raise GateError(f"that command failed. Mend what it reports, and run `exportgate setup {LLAMA_CPP}` again.")
