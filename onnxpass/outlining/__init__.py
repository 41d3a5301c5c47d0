"""Outlining: replacing regions of a graph by calls to shared functions.

    cut     out the nodes of each call of each selected module         cut.py
    share   one body among the calls that are wired alike              share.py
    build   the functions, and put the calls in the regions' place     outline.py, body.py

The first two steps change nothing, and may guess: a poor guess costs a second body, never a wrong result. The
caller proves that every output is still the same computation.
"""
