"""A server with the OpenAI API, as a Model.

replies.py     what a server says, as values
wire.py        the JSON that those are read from
transport.py   one request: its key, its retries, its time-out and its errors
server.py      the calls: completions, embeddings, and the tokenizer and template where a server shows them
offers.py      finds out which of those calls a server has
"""
