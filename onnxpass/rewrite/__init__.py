"""The engine under `FoldConstants`, `Optimize` and its parts.

A round visits each node once, after its producers. It infers the node's facts and offers the node to each
step; a node that a step changes or makes goes back on the worklist, and what loses its last reader is removed
at once. Rounds repeat until one changes nothing, which takes two or three whatever the model's size.
"""
