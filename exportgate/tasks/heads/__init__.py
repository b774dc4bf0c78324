"""What comes out of a model. A head names the outputs, turns them into the user's answer, and scores that.

    generation.py             tokens, from a prompt or in reply to an encoder
      ctc.py                    a transcript, frame by frame
    classifier.py             a label or a score
      image_classifier.py       for an image
      ranker.py                 an order of passages
    embedding.py              a vector
      sentence_embedding.py     as sentence-transformers makes it; sentence_modules.py reads that library's files,
                                and sentence_layers.py has its modules in PyTorch
      image_vectors.py          for an image, alone or matched against labels
    finder.py                 things that are found in an input
      tagger.py                 named entities
      span.py                   the answer to a question
      mask_filler.py            the likeliest tokens for a mask
      detector.py               boxes in an image

An indented file builds on the one above it. A *side* is the artifact or the reference.

A `Metric` is written with its name, its best value, its key in models.toml, and that key's default budget for fp32,
fp16, bf16, int8 and int4, in this order.

error_rates.py measures how far one text is from another, and picks the examples that a report shows.
"""
