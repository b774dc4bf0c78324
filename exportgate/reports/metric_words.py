"""Metrics' names as people write them."""

_WORDS = {
    "mean_kl": "KL",
    "wer": "WER",
    "cer": "CER",
    "p99_kl": "KL at the 99th percentile",
    "kind_kl": "KL on the worst kind of text",
    # These two are against the source. Alone, the first word would be read as an accuracy.
    "top1": "top-1 agreement",
    "top5": "top-5 agreement",
    "neighbours": "same nearest neighbour",
    # One of the kinds of judging text, as report.json names it.
    "scripts": "multilingual",
    "f1": "F1",
    "macro_f1": "macro F1",
    "ndcg_at_10": "nDCG@10",
    "recall_at_10": "recall@10",
    "own_transcript_wer": "WER",
    "own_transcript_cer": "CER",
}


def word_for(metric: str) -> str:
    """Return a metric's name as people write it."""
    return _WORDS.get(metric, metric.replace("_", " "))
