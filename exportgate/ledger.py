"""The verdicts on a cell's builds, and the link that leads to the newest build that has failed no check."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from exportgate.content import replacing, write_json
from exportgate.errors import GateError
from exportgate.store import Store

FORMAT = 1


@dataclass(frozen=True)
class Ledger:
    store: Store
    model: str
    target: str

    @property
    def link(self) -> Path:
        return self.store.root / self.model / self.target

    def require_free_link(self) -> None:
        if self.link.exists() and not self.link.is_symlink():
            raise GateError(f"{self.link} exists and exportgate did not make it. Move it, or choose another --store.")

    def record(self, key: str, statuses: Mapping[str, str]) -> None:
        """Add verdicts to a build. Checks that did not run keep their last one, so a partial run erases no failure."""
        file = self.store.area("verdicts") / self.model / f"{self.target}.json"
        file.parent.mkdir(exist_ok=True)
        with FileLock(file.with_suffix(".lock")):
            builds: dict[str, Any] = json.loads(file.read_bytes())["builds"] if file.exists() else {}
            earlier = builds.pop(key, {})
            # A check that could not run this time says nothing new about the same bytes.
            builds[key] = earlier | {k: v for k, v in statuses.items() if v != "error" or k not in earlier}
            write_json(file, {"format": FORMAT, "builds": builds})
            objects = self.store.area("objects")
            sound = [name for name, checks in builds.items() if not {"failed", "error"} & set(checks.values())]
            self._point_at(next((objects / name for name in reversed(sound) if (objects / name).is_dir()), None))

    def _point_at(self, build: Path | None) -> None:
        if build is None:
            self.link.unlink(missing_ok=True)
            return
        with replacing(self.link) as temporary:
            temporary.symlink_to(os.path.relpath(build, self.link.parent), target_is_directory=True)
