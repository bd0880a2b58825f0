"""Draws each step measure's ratios."""

from matplotlib.figure import Figure

_TITLES = {"worker": "In the worker", "local": "Scheduler to worker, local", "grpc": "Over gRPC"}


def draw(results, target, path):
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, measure in zip(figure.subplots(1, 3, sharey=True), _TITLES, strict=True):
        rows = [result for result in reversed(results) if result["measure"] == measure]
        labels = [f"{row['workload']}, {row['requests']:,}" for row in rows]
        bars = axes.barh(labels, [row["peer_us"] / row["ours_us"] for row in rows], color="#6b9bc9")
        for bar in bars:
            axes.annotate(
                f"{bar.get_width():.1f}",
                (0, bar.get_center()[1]),
                (3, -3),
                textcoords="offset points",
                fontsize=8,
            )
        goals = [target(**row) for row in rows]
        axes.scatter(goals, labels, marker="|", s=200, color="black", label="target")
        axes.set_title(_TITLES[measure])
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.supxlabel(
        "Times faster than vLLM 0.36.0, by workload and number of requests", fontsize=10
    )
    figure.savefig(path, dpi=110)
