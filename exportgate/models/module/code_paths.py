"""Follows a call through the Python of a user's module. A trace keeps only the way that its example went."""

import gc
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from exportgate.sources.user_code import describe_line, is_users_file

# A call is followed for at most this many instructions.
_MOST_STEPS = 200_000


@dataclass(frozen=True)
class CodePath:
    """The instructions of the user's code that one call ran, each as its file, its line and its offset."""

    steps: tuple[tuple[str, int, int], ...]

    def fork(self, other: "CodePath") -> str | None:
        """Return the line at which another call went a different way, as "net.py, line 12 (`if ...`)", if it did."""
        for index, (step, other_step) in enumerate(zip(self.steps, other.steps, strict=False)):
            if step != other_step:
                file, line, _ = self.steps[max(0, index - 1)]
                return describe_line(file, line)
        return None


def follow(call: Callable[[], object]) -> CodePath:
    """Make a call twice, and return the path of the second. The first may import modules and fill caches."""
    call()
    steps: list[tuple[str, int, int]] = []

    def on_event(frame: FrameType, event: str, argument: object) -> Any:
        if len(steps) >= _MOST_STEPS or not is_users_file(frame.f_code.co_filename):
            return None
        # Lines alone would not show which way `a if condition else b` went.
        frame.f_trace_opcodes = True
        if event == "opcode" and frame.f_lineno:
            steps.append((frame.f_code.co_filename, frame.f_lineno, frame.f_lasti))
        return on_event

    # Python 3.12 reports instructions only if some frame has asked for them before tracing starts.
    sys._getframe().f_trace_opcodes = True
    earlier = sys.gettrace()
    # The garbage collector runs other libraries' code at any point, which would look like a branch.
    gc.disable()
    sys.settrace(on_event)
    try:
        call()
    finally:
        sys.settrace(earlier)
        gc.enable()
    return CodePath(tuple(steps))
