"""Requests for what is read from a cell's files, or worked out from its checkpoint. `run/file_reader.py` does them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from exportgate.audit.settings.behaviour import Behaviour
from exportgate.audit.weights.adapter_share import AdapterShares
from exportgate.audit.weights.weight_audit import Cleared, WeightAudit, WeightCoverage
from exportgate.core.findings import Findings
from exportgate.core.limits import Limits
from exportgate.core.precision import Activations, Rounding
from exportgate.pipelines.facts import Tokens
from exportgate.pipelines.items import Item
from exportgate.pipelines.probe import Probe
from exportgate.plan.request import Request, T_co
from exportgate.probes.judging_reader import JudgingText


@dataclass(frozen=True)
class Reading(Request[T_co]):
    """A request that no loaded side answers."""


@dataclass(frozen=True)
class AuditWeights(Reading[WeightAudit]):
    """The artifact's matrices, read back from its files and compared with the checkpoint's."""


@dataclass(frozen=True)
class FindAdapter(Reading[AdapterShares | None]):
    """How much of the source's adapter the artifact's weights hold. It is None if the source has no adapter."""


@dataclass(frozen=True)
class AccountForWeights(Reading[WeightCoverage]):
    """Which of the matrices that the source reads for these probes were found in the artifact."""

    probes: tuple[Probe, ...]


@dataclass(frozen=True)
class TryAccusedWeights(Reading[tuple[Cleared, ...]]):
    """Which of the stored matrices that look wrong do no harm, as running the source on these probes shows."""

    accused: tuple[str, ...]
    probes: tuple[Probe, ...]
    # The artifact's `worst_error` on those probes.
    artifact_error: float


@dataclass(frozen=True)
class TwinFit:
    """How the reference has to round activations, once it holds the artifact's own weights."""

    # None if some weights found no place, or if a twin cannot follow how the artifact rounds.
    activations: Activations | None
    # The floats that the artifact computes in when it is told not to round activations to integers.
    floats: Activations


@dataclass(frozen=True)
class FitExactTwin(Reading[TwinFit]):
    """Whether the reference can hold every one of the artifact's quantised weights."""


@dataclass(frozen=True)
class PredictCosts(Reading[Mapping[str, float]]):
    """The loss that each module is predicted to cause under a rounding, by its name."""

    rounding: Rounding


@dataclass(frozen=True)
class ReadSettings(Reading[Mapping[str, Behaviour | None]]):
    """What each of some aspects of a folder, such as its tokenizer, does on fixed inputs. One that it lacks is None."""

    folder: Path
    aspects: tuple[str, ...]


@dataclass(frozen=True)
class CompareLoaderFiles(Reading[Mapping[str, Findings]]):
    """How a folder's config.json, and its second copies of settings, differ from the source, by each file's name."""

    folder: Path


@dataclass(frozen=True)
class CompareEngineFiles(Reading[Mapping[str, Findings]]):
    """How the generation settings that engines keep in a folder differ from the source's, by each file's name."""

    folder: Path


@dataclass(frozen=True)
class CompareHeldSettings(Reading[Findings]):
    """How one part of the settings that the artifact's file holds itself, as a GGUF file does, differs."""

    part: Literal["model", "tokenizer", "generation"]


@dataclass(frozen=True)
class OpenLayout(Reading[Limits]):
    """The limits of one of the extra layouts in the artifact's folder: a set of graphs for a serving library."""

    # Its index in `artifact.extra.layouts`.
    layout: int


@dataclass(frozen=True)
class Tokenized:
    """The ids of each of some texts, and the text of each of some rows of ids."""

    rows: list[list[int]]
    decoded: list[str]


@dataclass(frozen=True)
class RunSourceTokenizer(Reading[Tokenized]):
    """Some texts through the source's tokenizer, and back."""

    texts: tuple[str, ...]


@dataclass(frozen=True)
class RunConvertedTokenizer(Reading[Tokenized | None]):
    """Some texts and rows through the folder's OpenVINO tokenizers. It is None if openvino-genai is not set up."""

    texts: tuple[str, ...]
    rows: tuple[Tokens, ...]


@dataclass(frozen=True)
class Spell(Reading[list[str]]):
    """Each row of ids as text, by the source's tokenizer."""

    rows: tuple[Tokens, ...]


@dataclass(frozen=True)
class ReadJudgingTexts(Reading[tuple[JudgingText, ...]]):
    """The built-in texts that a language model is scored on, in the source's tokens."""


@dataclass(frozen=True)
class MakeFurtherInputs(Reading[tuple[Item, ...]]):
    """More built-in inputs, for a budget that the usual ones cannot settle."""


@dataclass(frozen=True)
class MakeFarProbesWithoutGaps(Reading[list[Probe]]):
    """Probes that reach far positions by real length. There are none if they would be too costly."""


@dataclass(frozen=True)
class ClientReleases(Reading[Mapping[str, str]]):
    """The releases of a serving library's distributions. The result is an error if one is missing."""

    client: str
