"""The checks, one file per area.

A check's `@claim` says what it asks, which is planned before anything is loaded. Its body names the functions from
`exportgate/judge/` that must find no problem in the answers.
"""
