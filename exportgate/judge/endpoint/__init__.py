"""The claims about a running server. Each problem starts with whose fault it is, such as "Template:".

    prompts.py          its tokenizer and its chat template make the source's prompt
    same_model.py       its weights answer as the source's: on short prompts, on long ones, and under load
    wrong_settings.py   and are no nearer to the source with a wrong RoPE base or window
    truncation.py       it reads the whole prompt, or refuses it
    replies.py          it picks and spells its likeliest token, ends where the source does, and streams alike
    embeddings.py       the same claims for an embedder
    since_baseline.py   it loses no more than it did

What those use:

    asking.py           the replies to some prompts, and which of them can be held against the source's
    reading.py          a reply as the source's tokens, from its log-probabilities or else from its text
    scoring.py          how the source rates each of those tokens
    loss.py             the loss over many replies, with its interval and its limits
    verdicts.py         from a measure to a problem or a doubt
"""
