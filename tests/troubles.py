"""Targets that meet with trouble. The environment says which, so that the next run makes the same artifact."""

import os
import shutil
import time
from pathlib import Path

from exportgate import Option, Session, Target, builtin_target
from exportgate.runtimes.onnxruntime import OnnxRuntime


def meet(moment):
    if os.environ.get("TROUBLE") == moment:
        Path("reached").touch()
        time.sleep(600)


def export(job):
    shutil.copytree(job.made_from, job.folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("manifest.json"))
    meet("export")
    if job.options["trouble"] == "full":
        Path("/dev/full").write_text("the rest of the weights")


class Troubled(Session):
    def __init__(self, session, trouble):
        self._session, self._trouble = session, trouble

    def run(self, feeds):
        meet("check")
        if self._trouble == "crash":
            os.abort()
        time.sleep(600 * (self._trouble == "hang"))
        return self._session.run(feeds)


class Runtime(OnnxRuntime):
    def load(self, file, loading):
        return Troubled(super().load(file, loading), loading.options["trouble"])


def pytest_exportgate_targets():
    return [Target("troubled", export, Runtime(), builtin_target("onnx"), {"trouble": Option("", str)})]
