"""Converting a model between opsets, up or down.

conversion.py   takes each node through the versions of its op, one at a time
schemas.py      checks a node against an opset's schema
steps/          the edits for the versions at which an op's form or meaning changed
expansions.py   decomposes an op for the opsets before it existed
ir_version.py   finds the oldest version of the file format that holds a model
"""
