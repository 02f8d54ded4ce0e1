"""The list ops that are not rows of the op table: they make tensors, reshape them or work along
their lines. csrc/routines holds their kernels."""
