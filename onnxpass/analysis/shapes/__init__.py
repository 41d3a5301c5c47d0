"""Shape inference that carries symbolic dimensions through shape arithmetic.

Whatever it finds holds on every run that succeeds, so a rewrite may rely on it. It starts from the shapes of
the model's inputs, and believes a declared shape elsewhere only where it cannot look inside the op.
"""
