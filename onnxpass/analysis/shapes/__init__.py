"""Shape inference that carries symbolic dimensions through shape arithmetic.

Whatever it finds holds on every run that succeeds, so a rewrite may rely on it. It starts from the shapes of
the model's inputs, and believes no size that is declared elsewhere, since those are often stale.
"""
