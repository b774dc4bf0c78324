"""Makes the artifact and the reference say each end token, and sees which of them stops there."""

from dataclasses import replace

from exportgate.audit.settings import end_tokens
from exportgate.core.errors import NotApplicable
from exportgate.core.findings import Findings
from exportgate.metrics.answer import Answer
from exportgate.pipelines.probe import Probe
from exportgate.run.run import CellRun


def stop_findings(run: CellRun, prompt: Probe) -> Findings:
    """Return the end tokens, of either side, at which only one of the two ends its reply to the prompt."""
    tokens = _end_tokens_of_either(run)
    probes = [_answered_with(prompt, token) for token in tokens]
    expected = run.answers.all_expected(probes)
    problems = []
    for token, probe, theirs in zip(tokens, probes, expected, strict=True):
        ours = run.answers.actual(probe)
        if ours.labels[0] != token:
            problems.append(f"The artifact cannot be made to say id {token}: its logits are not finite, or lack it.")
        elif _stopped(ours) and not _stopped(theirs):
            problems.append(_difference(token, stops="artifact", goes_on="reference"))
        elif _stopped(theirs) and not _stopped(ours):
            problems.append(_difference(token, stops="reference", goes_on="artifact"))
    return Findings(len(tokens), problems)


def _end_tokens_of_either(run: CellRun) -> list[int]:
    source, artifact = run.answers.source.facts.decoder, run.artifact.wiring.decoder
    assert source
    assert artifact
    # An id outside the vocabulary is never generated, so it ends no reply.
    tokens = sorted(token for token in {*source.stop_ids, *artifact.stop_ids} if 0 <= token < source.vocabulary)
    if not tokens:
        raise NotApplicable("it has no end token")
    # A bare graph is run with the source's end tokens, which would be compared with themselves.
    folder = run.artifact.folder
    if folder is None or end_tokens(folder) is None:
        raise NotApplicable("it comes with no generation settings")
    return tokens


def _answered_with(prompt: Probe, token: int) -> Probe:
    """Return the prompt with a reply that repeats the token: once if that ends it, and otherwise twice."""
    assert prompt.plan
    plan = replace(prompt.plan, generate=min(prompt.plan.generate, 2), favoured=token)
    return replace(prompt, name=f"a reply of id {token}", plan=plan)


def _stopped(answer: Answer) -> bool:
    """Return whether a reply ended by itself, which a mark after its last token shows."""
    return len(answer.tokens) > len(answer.labels)


def _difference(token: int, stops: str, goes_on: str) -> str:
    return f"At id {token} the {stops} stops and the {goes_on} does not. Compare eos_token_id in the two folders."
