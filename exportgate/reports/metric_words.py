"""Metrics' names as people write them."""

_WORDS = {
    "mean_kl": "KL",
    "wer": "WER",
    "cer": "CER",
    "top1": "top-1",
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
