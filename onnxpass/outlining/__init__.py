"""Outlining: regions of a graph go in, and calls to shared functions come out.

    cut     the exact nodes of each call of each selected module       cut.py
    share   one body among the calls that are wired alike              share.py
    build   the functions, and put the calls in the regions' place     outline.py, body.py

The first two steps only look, and may guess: a poor guess costs a second body, never a wrong number. The
caller proves that every output is still the same computation.
"""
