"""A model's answers, and how far one answer is from another. Nothing here runs a model or judges one.

answer.py        `Answer`: a model's outputs on one probe
comparison.py    the errors of one answer against another, position by position
odds.py          KL divergence over long texts, from a sample of the reference's next-token distribution
token_choice.py  how far a generated token's score is under the best one's
top_tokens.py    the reference's likeliest tokens at each step of a reply
array_file.py    stores `Odds` and `TopTokens` in .npz files
served_loss.py   KL divergence from the little that a server shows
measure.py       `Metric`, the common metrics with their default budgets, and `Measure`: a value beside its limit
intervals.py     confidence intervals
paired_test.py   whether one model is worse than another on the same inputs
tag_chunks.py    the entities in a row of tags
found.py         entities, spans and boxes, and how two sets of them are paired
fingerprint.py   the little that a baseline keeps of an answer, and how far it has drifted
"""
