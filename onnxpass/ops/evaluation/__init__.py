"""Computing ahead, in numpy, the ops whose operands are constant."""
