"""The chart in the docs."""

import matplotlib.pyplot as plt
from backlogs import OURS, PEERS, Load


def bars(axes, title, values, form):
    colours = ["#1565c0" if name == OURS else "#9e9e9e" for name in values]
    axes.bar_label(axes.barh(list(values), list(values.values()), color=colours), fmt=form, padding=3)
    axes.set_title(title, loc="left", fontsize=10)
    axes.invert_yaxis()
    axes.margins(x=0.18)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def draw(path, costs, backlogs):
    figure, ((first, second), (third, fourth)) = plt.subplots(2, 2, figsize=(10, 4), layout="constrained")
    rate, lock = Load(600, 20), Load(300, work=0.02)
    on_rate, on_lock = (
        {name: backlogs[load, name] for name in (OURS, *PEERS) if (load, name) in backlogs} for load in (rate, lock)
    )
    stacks = {name: costs[name].microseconds for name in costs if "+" in name}
    bars(first, f"Pickups a job, {rate}", {name: each.pickups for name, each in on_rate.items()}, "{:.1f}")
    bars(second, f"Dead-lettered, {rate}", {name: each.dead for name, each in on_rate.items()}, "{:.0f}")
    bars(third, f"Lock busy, {lock}", {name: each.used for name, each in on_lock.items()}, "{:.0%}")
    bars(fourth, "Time added by all three guards", {OURS: costs["all three"].microseconds, **stacks}, "{:.0f} µs")
    figure.savefig(path, dpi=110)
