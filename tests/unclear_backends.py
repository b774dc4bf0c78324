"""A target that is right, and hides what some checks look at."""

from dataclasses import replace

from exportgate import Session, builtin_target
from exportgate.runtimes.openvino import OpenVino


class Secretive(Session):
    def __init__(self, session):
        self._session = session

    def run(self, feeds):
        return self._session.run(feeds)

    def reset(self):
        self._session.reset()


class Opaque(OpenVino):
    def inspect(self, file, loading):
        return replace(super().inspect(file, loading), weights=None)

    def load(self, file, loading):
        return Secretive(super().load(file, loading))


def pytest_exportgate_targets():
    return [replace(builtin_target("openvino"), name="opaque", runtime=Opaque())]
