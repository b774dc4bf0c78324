"""What a run says when artifacts/MODEL/TARGET does not lead to the build that it has checked."""

from exportgate.store.ledger import Ledger
from exportgate.verdict.decision import Verdict, decide

_CHECKS_NAMED = 3


def why_unlinked(ledger: Ledger, key: str, link: str, this_run: Verdict) -> str:
    """Return why the link does not lead to this build, or why the build's manifest is no pass. Otherwise "".

    `key` is the build's key in the store, and `link` is the link's path, for the message.
    """
    leads_elsewhere = ledger.linked_key() not in (key, None)
    all_runs = decide(ledger.outcomes()[key])
    left_open = [check for check in all_runs.unresolved if check not in this_run.unresolved]
    if left_open and not this_run.blocks:
        names = ", ".join(left_open[:_CHECKS_NAMED])
        reason = f"This build has yet to pass {names}, which it did not pass in an earlier run."
    elif not leads_elsewhere:
        # The link leads to this build, or there is no link, which the verdict explains.
        return ""
    elif all_runs.passed:
        reason = "The older build has passed more checks. Run them all on this one to move the link."
    else:
        reason = "This build has not passed."
    if leads_elsewhere:
        return f"the link {link} stays on an older build. {reason}"
    return reason
