"""Compiles the native code, for setup.py and for `python -m torch_foreach build`.

files       where the results lie, and which PyTorch each module serves
toolchain   the compiler, and what to install if it will not do
libraries   the sources and flags of each result
make        runs the compiler on what has changed
command     `python -m torch_foreach build`

It runs before there is anything to load, so it imports nothing else of the package.
"""
