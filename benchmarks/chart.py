"""Draws the README's charts, of speed and of memory."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .formats import FUSED, PEAK
from .harness import LIMIT, OURS, Result

INK, BAR, MARK, PEER = "#24292f", "#2f6fb3", "#d9730d", "#a5adb7"
LABEL = {"ha": "right", "va": "center", "fontweight": "bold", "color": BAR}
TICKS = [1, 3, 10, 30, 100, 300]
# Text stays text, and ids are fixed, so that the same results give the same small file.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "chart", "font.size": 10, "text.color": INK}


def draw(results: list[Result], machine: str, path: Path) -> None:
    """A panel for each case, and a bar for each workload."""
    cases = list(dict.fromkeys(r.case for r in results))
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(10, 3.8), layout="constrained", facecolor="white")
        panels = figure.subplots(1, len(cases), sharex=True, sharey=True, squeeze=False)[0]
        for panel, case in zip(panels, cases, strict=True):
            found = [r for r in results if r.case == case]
            names = [r.workload for r in found]
            bars = panel.barh(names, [r.speedup - 1 for r in found], 0.6, left=1, color=BAR)
            limits = [r.seconds[r.peer] / r.seconds[LIMIT] for r in found]
            (marks,) = panel.plot(limits, names, "|", color=MARK, markersize=17, markeredgewidth=2)
            for r in found:
                place = panel.get_yaxis_transform()
                panel.text(-0.02, r.workload, f"{r.speedup:.1f}x", transform=place, **LABEL)
            panel.axvline(1, color=INK, linewidth=0.8)
            panel.set_title(case, fontweight="bold", loc="left", fontsize=11)
            panel.set_xscale("log")
            panel.set_xticks(TICKS, [f"{tick}x" for tick in TICKS])
            panel.minorticks_off()
            panel.tick_params(axis="y", length=0, pad=48)
            panel.grid(axis="x", color="#e3e6ea")
            panel.set_axisbelow(True)
            panel.spines[["top", "right", "left"]].set_visible(False)
        speedups = [r.speedup for r in results]
        # On tiny tensors the limit is far off, and to reach it would flatten every bar.
        panels[0].set_xlim(0.9 * min(1, *speedups), 1.3 * max(1, *speedups))
        panels[0].invert_yaxis()
        figure.suptitle("Speed-up over the fastest peer (log scale)", fontweight="bold")
        labels = ["torch_foreach", "the memory limit, where it is on the scale"]
        figure.legend(
            [bars, marks], labels, loc="outside lower center", ncols=2, frameon=False, title=machine
        ).get_title().set_fontsize(8)
        figure.savefig(path, metadata={"Date": None})


def draw_memory(results: list[Result], path: Path, workload: str = "resnet50") -> None:
    """A bar for each of our formats, and for each peer, from the suite `formats`."""
    ours, peers = {}, {}
    for r in results:
        peaks = r.notes.get(PEAK, "") if r.workload == workload else ""
        for name, _, size in (item.rpartition(" ") for item in peaks.split(", ") if item):
            if name == OURS:
                ours[f"ours: {r.case.removeprefix('AdamW ')}"] = float(size)
            else:
                peers[f"PyTorch: {name}" if name == FUSED else f"{name}: float32, 8-bit"] = float(
                    size
                )
    sizes = dict(sorted((peers | ours).items(), key=lambda pair: pair[1]))
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(10, 2.4), layout="constrained", facecolor="white")
        panel = figure.subplots()
        colours = [BAR if name in ours else PEER for name in sizes]
        bars = panel.barh(list(sizes), list(sizes.values()), 0.6, color=colours)
        panel.bar_label(bars, fmt="%.1f", padding=4, fontweight="bold")
        panel.set_xticks([])
        panel.tick_params(axis="y", length=0)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        title = f"Peak bytes for each parameter, with its gradient: AdamW on {workload}"
        figure.suptitle(title, fontweight="bold")
        figure.savefig(path, metadata={"Date": None})
