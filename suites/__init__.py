"""The checks, one file per area.

A check's `@claim` says what it asks, which is planned before anything is loaded. Its body names the functions from
`exportgate/judge/` that must find no problem in the answers.

    @claim(asks.X("name"))   the requests to run first, from `plan/asks.py`. `plan/claims.py` explains the keywords
    probes.name              a group of probes that the claim names. Each is a method of the makers in `probes/`
    prove(function, ...)     calls a judging function, and fails the check if that finds a problem

A check's docstring is its claim. "It" is the artifact, unless the file is about clients, and "the original" is the
reference. A check with no `@claim` is for every cell, and asks nothing in advance.
"""
