"""Derivatives of graphs, and calls under autograd."""
