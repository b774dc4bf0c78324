"""Targets whose speed is set by a file in the artifact, so that a test of timing need not depend on the machine."""

import json
import shutil
import time
from dataclasses import replace

from exportgate import Option, Session, Target, builtin_target
from exportgate.runtimes.onnxruntime import OnnxRuntime


def export(job):
    shutil.copytree(job.made_from, job.folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("manifest.json"))
    (job.folder / "pause.json").write_text(json.dumps(job.options))


class Pausing(Session):
    def __init__(self, session, options):
        self._session, self._options = session, options

    def run(self, feeds):
        assert len(feeds["input_ids"]) <= self._options["rows"]
        time.sleep((self._options["ms"] + self._options["ms_per_token"] * feeds["attention_mask"].shape[1]) / 1000)
        return self._session.run(feeds)


class Paused(OnnxRuntime):
    def load(self, file, loading):
        return Pausing(super().load(file, loading), json.loads((file.parent / "pause.json").read_bytes()))

    def inspect(self, file, loading):
        graph = super().inspect(file, loading)
        return replace(graph, files=(*graph.files, file.parent / "pause.json"))


def pytest_exportgate_targets():
    options = {"ms": Option(0, int), "ms_per_token": Option(0.0, float), "rows": Option(99, int)}
    return [Target("paused", export, Paused(), builtin_target("onnx"), options)]
