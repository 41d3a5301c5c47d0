"""Shape inference that carries symbolic dimensions through shape arithmetic.

Whatever it finds holds on every run that succeeds, so a rewrite may rely on it. It starts from the shapes of
the model's inputs, and believes no size that is declared elsewhere, since those are often stale.

A rule sees only a reviewed version of its op, used as the schema says (`ops/well_formed.py`). It declines by
raising `UnknownError`; any other exception is a bug, and fails the pass.

A rule takes an `Operation` and returns the facts of its outputs. Each file ends in a table of its `RULES`.
"""
