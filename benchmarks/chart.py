"""The chart in the docs."""

import matplotlib.pyplot as plt
from backlogs import OURS, PEERS, REDIS, Load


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

    def of(load, figure):
        names = [name for name in (OURS, *PEERS) if (load, name, REDIS) in backlogs]
        return {name: getattr(backlogs[load, name, REDIS], figure) for name in names}

    rate, lock = Load(20, behind=3), Load(work=0.05, behind=3)
    stacks = {name: costs[name].microseconds for name in costs if "+" in name}
    bars(first, f"Quota used: {rate}", of(rate, "used"), "{:.0%}")
    bars(second, f"Time in use: {lock}", of(lock, "used"), "{:.0%}")
    bars(third, f"Pickups a job: {Load(20)}", of(Load(20), "pickups"), "{:.1f}")
    bars(fourth, "Time added by all three guards", {OURS: costs["all three"].microseconds, **stacks}, "{:.0f} µs")
    figure.savefig(path, dpi=110)
