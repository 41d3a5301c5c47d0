"""TensorRT as a target. The tests hold what is said here to TensorRT-RTX's parser.

consumer.py     the `Consumer`, which calls the rest
ops.py          the ops that the parser takes, and the forms of them that it rejects
reading.py      the attributes and inputs that it reads, and so the nodes that it misreads
functions.py    how it reads functions and plugins
adapting.py     changes to functions, with quantizers.py and specializing.py
lowering.py     rewrites of single nodes, with respelling.py
faults.py       what is left wrong after those
"""
