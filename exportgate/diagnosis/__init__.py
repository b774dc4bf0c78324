"""Turns a wrongly answered probe into a few lines. The verdict has been reached by then, and nothing here changes it.

steps.py     the order of the questions, each of which is a further round of requests
causes.py    common mistakes, each as the failing probe with one change
baked_in.py  a branch or a size that a trace has kept of a user's module
shrinking.py the smallest probe that still fails
pattern.py   what that probe says about the fault
layers.py    the first layer in which the two sides part
"""
