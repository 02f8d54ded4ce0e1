"""What runs the entries that the CPU kernels hand over."""
