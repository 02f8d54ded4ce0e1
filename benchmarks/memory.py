"""Each contender's peak memory, as a note for a result."""

import sys

from .harness import LIMIT, Contenders, peak_megabytes


def peaks(contenders: Contenders) -> dict[str, str]:
    """Call it after the timing, when state exists: what is left to measure is temporaries."""
    if sys.platform != "linux":
        return {}
    found = [f"{name} {peak_megabytes(f):.0f}" for name, f in contenders.items() if name != LIMIT]
    return {"extra MB at peak": ", ".join(found)}
