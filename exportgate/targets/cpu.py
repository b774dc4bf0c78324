"""Which 8-bit arithmetic this CPU has."""

import platform
from collections.abc import Mapping
from typing import Any

from exportgate.targets.base import Option

CPU_OPTION = Option("auto", str, ("auto", "arm64", "avx2", "vnni"))


def chosen_cpu(options: Mapping[str, Any]) -> dict[str, str]:
    """The kind of CPU to quantise for. This runs in a worker, and becomes part of the artifact's key."""
    if options["cpu"] != "auto":
        return {"cpu": options["cpu"]}
    if platform.machine().lower() in ("arm64", "aarch64"):
        return {"cpu": "arm64"}
    import torch

    features = torch.cpu.get_capabilities()
    return {"cpu": "vnni" if features.get("avx512_vnni") or features.get("avx_vnni") else "avx2"}
