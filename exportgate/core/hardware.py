"""What this machine has, as far as this process may use it."""

import os
import platform
import re
from functools import cache
from pathlib import Path

import psutil

# The instruction sets by which runtimes choose their kernels.
_FEATURES = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "amx_int8", "asimddp", "sve")


def _read_if_present(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def cores() -> int:
    """Return how many cores this process may use. A container may see every core, and have a quota of a few."""
    visible = _visible_cores()
    quota = re.fullmatch(r"(\d+) (\d+)\s*", _read_if_present("/sys/fs/cgroup/cpu.max"))
    if quota is None:
        return visible
    allowed_time, period = map(int, quota.groups())
    return max(1, min(visible, allowed_time // period))


def _visible_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def free_memory(with_swap: bool = True) -> int:
    """Return the bytes of memory that are available, within a container's limit."""
    free = psutil.virtual_memory().available
    if with_swap:
        free += psutil.swap_memory().free
    limit = _container_memory()
    if limit is None:
        return free
    # The rest of what a container uses is cached files, which the kernel takes back.
    used = re.search(r"^anon (\d+)", _read_if_present("/sys/fs/cgroup/memory.stat"), re.MULTILINE)
    return min(free, limit - int(used[1]) if used else limit)


def total_memory() -> int:
    """Return the bytes of memory that this machine has, within a container's limit."""
    total = psutil.virtual_memory().total
    return min(total, _container_memory() or total)


def _container_memory() -> int | None:
    limit = _read_if_present("/sys/fs/cgroup/memory.max").strip()
    return int(limit) if limit.isdecimal() else None


def kind_of_cpu() -> str:
    """Return what decides which kernels a runtime takes: the CPU's description without its number of cores."""
    return re.sub(r"\(\d+ cores(, )?", "(", describe_cpu())


@cache
def describe_cpu() -> str:
    """Return enough about the CPU to tell whether times from two machines can be compared."""
    fields = dict(re.findall(r"^(\w[\w ]*?)\s*: (.*)$", _read_if_present("/proc/cpuinfo"), re.MULTILINE))
    name = fields.get("model name") or platform.processor() or platform.machine()
    details = [f"{cores()} cores"]
    # Clouds give several generations one name, so the model's numbers are added.
    model = "/".join(fields[key] for key in ("cpu family", "model", "CPU part") if key in fields)
    if model:
        details.append(f"model {model}")
    # x86 lists them as "flags", and Arm as "Features".
    flags = fields.get("flags", fields.get("Features", "")).split()
    details += [feature for feature in _FEATURES if feature in flags]
    return f"{name} ({', '.join(details)})"
