"""A value that is saved in an optimiser's state dict, and reaches whoever asks after it is loaded.

Trainer tells no callback which checkpoint it resumes, so `Averaging` sends its state this way. If
nobody asks, it is not saved again. See Note [Parcels].
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from ._options import Group

KEY = "foreach_averaging"

# Note [Parcels]
# PyTorch's loader keeps a saved group as the object that it is, and its `state_dict` copies only a
# group's items. So a parcel is an attribute of the first group, as `_metadata` is of a module's
# state dict. Our loaders build new groups: they make it an item, which our `state_dict` leaves out.
# For any other loader it is saved as an item, the one thing that is sure to be kept.


def send(state_dict: dict[str, Any], parcel: Any, as_item: bool) -> None:
    groups = state_dict["param_groups"]
    if as_item:
        groups[0][KEY] = parcel
    else:
        groups[0] = OrderedDict(groups[0])
        setattr(groups[0], KEY, parcel)


def take(group: Group) -> Any:
    """Removes it from an optimiser's first group. None if there is none."""
    return getattr(group, "__dict__", {}).pop(KEY, None) or group.pop(KEY, None)


def unwrapped(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """A copy for our loaders, in which any parcel is an item."""
    groups = state_dict.get("param_groups")
    if not (isinstance(groups, list) and groups and KEY in getattr(groups[0], "__dict__", ())):
        return dict(state_dict)
    return {**state_dict, "param_groups": [{**groups[0], KEY: vars(groups[0])[KEY]}, *groups[1:]]}


def drop(state_dict: dict[str, Any]) -> dict[str, Any]:
    for group in state_dict["param_groups"]:
        group.pop(KEY, None)
    return state_dict
