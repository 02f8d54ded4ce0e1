"""What a call means: a loop of PyTorch's single-tensor ops."""
