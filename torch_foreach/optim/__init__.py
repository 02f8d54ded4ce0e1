"""Optimisers whose whole step is one parallel pass."""

from ._adam import Adam, Adamax, AdamW, NAdam, RAdam
from ._base import FusedOptimizer
from ._classic import ASGD, SGD, Adadelta, Adagrad, RMSprop, Rprop
from ._offload import Offload
from ._recent import LAMB, AdamWScheduleFree, Lion

__all__ = [
    "ASGD",
    "LAMB",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "Adamax",
    "AdamW",
    "AdamWScheduleFree",
    "FusedOptimizer",
    "Lion",
    "NAdam",
    "Offload",
    "RAdam",
    "RMSprop",
    "Rprop",
]

for _name in __all__:  # pickles then name the public module
    globals()[_name].__module__ = __name__
