"""Draw return, losses, batch size and speed of runs, finished or live."""

import math
import sys
import textwrap
import warnings
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ppo_mpi.base.messages import inert, log
from ppo_mpi.config.flags import Parser, run_command
from ppo_mpi.errors import import_extra
from ppo_mpi.parallel.process import launcher_rank
from ppo_mpi.tools.outputs import check_output, output_file

if TYPE_CHECKING:  # what loads NumPy is imported where it is used, so that --help need not wait
    from ppo_mpi.tools.curves import Group, RunCurves

_PANELS = {
    "episode_return": "Return",
    "batch_size": "Batch size and noise scale",
    "steps_per_second": "Env steps a second",
    "loss_policy": "Policy loss",
    "loss_value": "Value loss",
    "entropy": "Entropy",
}
# Figures that share a panel: its name, their name in the legend, and how they are drawn.
_GUESTS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "eval_return": ("episode_return", "evaluation", {"ls": "none", "marker": "o", "ms": 3.5}),
    "noise_scale": ("batch_size", "noise scale", {"lw": 0.8, "alpha": 0.6}),
}
# For the columns of one panel, in turn. Colours are for the runs.
_SHARING = ("-", "--", ":", "-.")
# A resume is no line, since one that also resizes would hide behind the resize's.
_RESUME: dict[str, Any] = {"ls": "none", "marker": "v", "ms": 6, "clip_on": False}
# More lines than this would hide the curves, so each becomes a tick on the axis.
_MAX_RESIZE_LINES = 10
_STYLE = {
    # A run's name is shown as it is, never read as TeX.
    "text.parse_math": False,
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "axes.formatter.useoffset": False,
    "font.size": 9,
    "lines.linewidth": 1.6,
}


def main(words: Sequence[str]) -> int:
    parser = Parser("plot", __doc__)
    add = parser.add_argument
    add("runs", type=Path, nargs="+", metavar="RUN", help="runs, or folders of them")
    add("--out", type=Path, metavar="FILE", required=True, help=".png, .svg, .pdf")
    add("--columns", nargs="+", default=[], metavar="NAME", help="a panel for each; A+B share one")
    seeds = parser.add_mutually_exclusive_group()
    seeds.add_argument("--separate", action="store_true", help="a line for each seed, not a band")
    seeds.add_argument("--interval", action="store_true", help="shade the mean's 95%% interval")
    add("--by-options", action="store_true", help="pool seeds whatever their code")
    add("--title", help="by default, the environments")
    flags = parser.parse_intermixed_args(words)
    if launcher_rank() != 0:
        return 0

    from ppo_mpi.tools.curves import check_column, group_runs, read_runs

    style = import_extra("matplotlib.style", "viz", "Plotting")
    kind = check_output(flags.out, "--out", (".png", ".svg", ".pdf"))
    columns = " ".join(flags.columns).replace(",", " ").split()
    runs = read_runs(flags.runs, "+".join(columns or _GUESTS).split("+"))
    for name in (name for panel in columns for name in _columns_of(panel, runs)):
        check_column(name, runs)
    groups = group_runs(runs, flags.separate, flags.by_options)
    if flags.interval and any(len(group.runs) == 1 for group in groups):
        log.warning("a setting with one seed has no interval.")
    with (
        style.context(["default", _STYLE]),
        warnings.catch_warnings(record=True, action="always") as caught,
        output_file(flags.out) as partial,
    ):
        draw(groups, flags.title, columns, flags.interval).savefig(partial, format=kind, dpi=130)
    if kind != "svg" and any("Glyph" in str(warning.message) for warning in caught):
        log.warning("the font lacks a character of a label; .svg keeps it.")
    print(inert(f"Wrote {flags.out}: {'; '.join(group.label for group in groups)}"))
    return 0


def draw(
    groups: Sequence["Group"],
    title: str | None = None,
    columns: Sequence[str] = (),
    interval: bool = False,
) -> Any:
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    titles, guests = ({name: name for name in columns}, {}) if columns else (_PANELS, _GUESTS)
    across = min(len(titles), 3)
    down = math.ceil(len(titles) / across)
    size = 3 + 3 * across, 1 + 2.6 * down + 0.2 * (len(groups) // across)
    figure = Figure(figsize=size, layout="constrained")
    panels: dict[str, Any] = {}
    for place, (name, text) in enumerate(titles.items(), 1):
        first = next(iter(panels.values()), None)
        panels[name] = figure.add_subplot(down, across, place, sharex=first)
        panels[name].set_title(_label(text, 40), pad=8)
        if place + across > len(titles):
            panels[name].set_xlabel("env steps")
        else:
            panels[name].tick_params(labelbottom=False)
    runs = [run for group in groups for run in group.runs]
    shown, legend = {name: _columns_of(name, runs) for name in panels}, []
    for number, group in enumerate(groups):
        look: dict[str, Any] = {
            "color": f"C{number % 10}",
            "ls": ("-", "-.", ":")[number // 10 % 3],
        }
        for host, names in shown.items():
            for name, style in zip(names, cycle(_SHARING)):
                own = {"ls": style} if len(names) > 1 else {}
                _draw_band(panels[host], group, name, look | own, interval)
        for name, (host, _, guest_look) in guests.items():
            _draw_band(panels[host], group, name, look | guest_look, shaded=False)
        legend.append((Line2D([], [], **look), _label(group.label, 48)))
    for name, (_, text, guest_look) in guests.items():
        if any(name in run.curves for run in runs):
            legend.append((Line2D([], [], color="0.3", **guest_look), text))
    for host, names in shown.items():
        if len(names) > 1:
            lines = [Line2D([], [], color="0.3", ls=ls) for _, ls in zip(names, cycle(_SHARING))]
            panels[host].legend(lines, [_label(name, 40) for name in names], frameon=False)
    for panel in panels.values():
        _draw_marks(panel, groups)
    for text, mark in ("resize", {"ls": "--", "lw": 1}), ("resume", _RESUME):
        if any(getattr(run, f"{text}s") for run in runs):
            legend.append((Line2D([], [], color="0.3", **mark), text))
    if interval:
        legend.append((Line2D([], [], color="0.3", alpha=0.18, lw=8), "95% interval of the mean"))
    _scale_axes(panels)
    widest = max(len(text.partition("\n")[0]) for _, text in legend)
    entries = figure.legend(
        [line for line, _ in legend],
        ["?"] * len(legend),
        loc="outside lower center",
        ncols=min(max(1, int(12.5 * size[0]) // (8 + widest)), len(legend)),
        frameon=False,
    )
    # Set afterwards, since matplotlib may drop a label that begins with an underscore.
    for entry, (_, text) in zip(entries.get_texts(), legend, strict=True):
        entry.set_text(text)
    tasks = dict.fromkeys(run.task for run in runs)
    figure.suptitle(_label(title or ", ".join(tasks), 9 * size[0]), size=13)
    return figure


def _columns_of(panel: str, runs: Sequence["RunCurves"]) -> list[str]:
    """A column of the user's may have a plus in its own name."""
    return [panel] if any(panel in run.curves for run in runs) else panel.split("+")


def _draw_band(
    panel: Any,
    group: "Group",
    name: str,
    look: dict[str, Any],
    interval: bool = False,
    shaded: bool = True,
) -> None:
    from ppo_mpi.tools.curves import band_of

    curves = [run.curves[name] for run in group.runs if name in run.curves]
    if not curves:
        return
    stepwise = name == "batch_size"
    band = band_of(curves, stepwise, interval and not stepwise)
    look = ({"marker": "."} if len(band.steps) == 1 else {}) | look
    drawstyle = "steps-pre" if stepwise else "default"
    panel.plot(band.steps, band.mean, drawstyle=drawstyle, gid=name, **look)
    if len(curves) > 1 and shaded:
        shade = {"color": look["color"], "alpha": 0.18, "lw": 0}
        panel.fill_between(band.steps, *band[2:], step="pre" if stepwise else None, **shade)


def _draw_marks(panel: Any, groups: Sequence["Group"]) -> None:
    resizes = [sorted({step for run in group.runs for step in run.resizes}) for group in groups]
    height = 1 if sum(map(len, resizes)) <= _MAX_RESIZE_LINES else 0.03
    for number, (group, steps) in enumerate(zip(groups, resizes, strict=True)):
        look = {"color": f"C{number % 10}", "transform": panel.get_xaxis_transform()}
        if steps:
            panel.vlines(steps, 0, height, ls="--", lw=1, alpha=0.7, gid="resize", **look)
        if resumes := [step for run in group.runs for step in run.resumes]:
            panel.plot(resumes, [1] * len(resumes), gid="resume", **_RESUME, **look)


def _scale_axes(panels: dict[str, Any]) -> None:
    from matplotlib.ticker import EngFormatter, FuncFormatter, NullLocator

    for panel in panels.values():
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panel.set_xlim(left=0)
    sizes, speed = panels.get("batch_size"), panels.get("steps_per_second")
    if sizes and any(line.get_gid() == "batch_size" for line in sizes.lines):
        sizes.set_yscale("log", base=2, nonpositive="mask")
        low, high = sizes.get_ylim()
        sizes.set_ylim(low / 1.5, high * 1.5)  # so that a constant size has a tick beside it
        sizes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
        sizes.yaxis.set_minor_locator(NullLocator())
    if speed:
        speed.set_ylim(0, speed.get_ylim()[1] * 1.05)
        if speed.get_ylim()[1] > 10:
            speed.yaxis.set_major_formatter(EngFormatter(sep=""))


def _label(text: str, width: int) -> str:
    plain = inert(text).replace("\n", "\\n")
    return "\n".join(textwrap.wrap(plain, width, max_lines=4, placeholder="…"))


if __name__ == "__main__":
    sys.exit(run_command(main))
