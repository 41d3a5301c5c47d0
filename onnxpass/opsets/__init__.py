"""The one account of what changes between opsets, and the steps up and down.

schemas.py      what the schemas show: versions, new attributes and operands, types
steps/          the versions at which an op's form or meaning changed
expansions.py   ops spelled out for the opsets before they existed
ir_version.py   the oldest version of the file format that holds a model
conversion.py   taking each node of a model through those, one version at a time
"""
