"""Kind 32: faults of a running server, and the sound deployments that must pass beside them."""

from dataclasses import dataclass, replace

from exportgate.miniatures.tokenizer import END_OF_TURN
from tests.catalogue.server import Deployment

KIND = 32

# What Ollama offers, and what `transformers serve` does.
NO_IDS = Deployment(shows_ids=False, shows_prompts=False)
TEXT_ONLY = replace(NO_IDS, logprobs=False)
ROUNDED = 0.02

SOUND = {
    "like llama-server": Deployment(),
    "like Ollama": replace(NO_IDS, wraps_texts=True),
    "text only": TEXT_ONLY,
    "rounded": Deployment(noise=ROUNDED),
    "rounded, text only": replace(TEXT_ONLY, noise=ROUNDED),
}


@dataclass(frozen=True)
class ServerFault:
    summary: str
    deployment: Deployment
    # The check that must fail, and how its message starts.
    check: str
    blames: str
    precision: str | None = None
    embeds: bool = False


SERVER_FAULTS = [
    ServerFault("Other weights under the same name.", Deployment(noise=1), "test_same_model", "Weights"),
    ServerFault("The same, with no log-probabilities.", replace(TEXT_ONLY, noise=1), "test_same_model", "Weights"),
    ServerFault(
        "Rounded weights, said to be fp16.", Deployment(noise=5 * ROUNDED), "test_same_model", "Weights", "fp16"
    ),
    ServerFault(
        "A RoPE base that is ten times too large.",
        Deployment(config=(("rope_theta", 1e5),)),
        "test_same_model",
        "Weights",
    ),
    ServerFault(
        "The sliding window is lost.",
        Deployment(config=(("sliding_window", None),)),
        "test_same_model_at_length",
        "Weights",
    ),
    ServerFault(
        "The same, with no log-probabilities.",
        replace(TEXT_ONLY, config=(("sliding_window", None),)),
        "test_same_model_at_length",
        "Weights",
    ),
    ServerFault(
        "A RoPE base that is three times too large, under rounding.",
        Deployment(noise=ROUNDED, config=(("rope_theta", 3e4),)),
        "test_same_model_at_length",
        "Weights",
    ),
    ServerFault("Its tokenizer lowers the case.", Deployment(lower_case=True), "test_same_tokens", "Tokenizer"),
    ServerFault(
        "The same, with only counts to show it.", replace(NO_IDS, lower_case=True), "test_same_tokens", "Tokenizer"
    ),
    ServerFault(
        "Its template names the assistant otherwise.",
        Deployment(template=("assistant", "model")),
        "test_same_template",
        "Template",
    ),
    ServerFault(
        "Its template drops the system message.", replace(NO_IDS, drops_system=True), "test_same_template", "Template"
    ),
    ServerFault(
        "Its template has other tokens, but as many.",
        replace(NO_IDS, template=("<turn>", "<tool>")),
        "test_same_template",
        "Template",
    ),
    ServerFault("A chat gets a second BOS token.", Deployment(second_bos=True), "test_same_template", "Template"),
    ServerFault(
        "A long prompt is cut with no error.", replace(TEXT_ONLY, cuts_at=1500), "test_whole_prompt", "Truncation"
    ),
    ServerFault(
        "The same, and it counts the whole prompt.",
        Deployment(cuts_at=240, counts_before_cut=True),
        "test_whole_prompt",
        "Truncation",
    ),
    ServerFault(
        "The end of a turn is no end token.", Deployment(lost_end_token=END_OF_TURN), "test_stop_rules", "Stop rules"
    ),
    ServerFault(
        "The same, with no log-probabilities.",
        replace(TEXT_ONLY, lost_end_token=END_OF_TURN),
        "test_stop_rules",
        "Stop rules",
    ),
    ServerFault("It has a stop string of its own.", Deployment(stop_string="1"), "test_stop_rules", "Stop rules"),
    ServerFault(
        "It applies a repetition penalty by default.", Deployment(repeat_penalty=1.3), "test_greedy_choice", "Sampling"
    ),
    ServerFault(
        "It writes the end token into the text.", Deployment(writes_end_token=True), "test_reply_text", "Tokenizer"
    ),
    ServerFault("A stream loses a piece.", Deployment(stream_drops_a_piece=True), "test_streaming", "Streaming"),
    ServerFault(
        "Requests at once get each other's replies.",
        Deployment(mixes_up_requests=True),
        "test_concurrent_requests",
        "Load",
    ),
    ServerFault("An embedder with other weights.", Deployment(noise=1), "test_same_model", "Weights", embeds=True),
    ServerFault(
        "It pools the first token, and not the mean.",
        Deployment(pools_first_token=True),
        "test_same_model",
        "Pooling",
        embeds=True,
    ),
    ServerFault(
        "Its vectors are three times too long.", Deployment(scale=3), "test_same_model", "Pooling", embeds=True
    ),
    ServerFault(
        "It pools the padding of a batch.",
        Deployment(pools_padding=True),
        "test_concurrent_requests",
        "Load",
        embeds=True,
    ),
    ServerFault(
        "It embeds only the start of a long text.",
        Deployment(cuts_at=100, counts_before_cut=True),
        "test_whole_prompt",
        "Truncation",
        embeds=True,
    ),
]
