"""Turns results.json into the tables of docs/performance.md and the README's chart."""

import json
import re
from pathlib import Path

from benchmarks import RESULTS

DOCS = Path(__file__).parents[1] / "docs"
# For each row: what it is, and its target as (contender, ratio). A ratio below 1 is how much slower we may be.
ROWS = {
    "rows": ("DCP, 4 ranks, row shards, to safetensors, `--no-sync`", ("fastest peer", 12)),
    "durable": ("the same, durable (the default)", ("cp -r and sync", 1 / 1.15)),
    "columns": ("column shards, `--no-sync`", ("dcp_to_torch", 8)),
    "bf16": ("row shards, cast to bf16 (the peer does not cast), `--no-sync`", ("dcp_to_torch", 6)),
    "with Adam": ("only the model, out of 6.5 GB with Adam state", ("unshard, 2.2 GB model alone", 1 / 1.15)),
    "small tensors": ("10,000 small tensors, 4 ranks, `--no-sync`", ("dcp_to_torch", 6)),
    "ZeRO-3": ("ZeRO-3, 1.3 GB of weights, `--no-sync`", ("zero_to_fp32.py", 8)),
    "sharded safetensors": ("PyTorch's sharded safetensors, `--no-sync`", ("consolidate_safetensors_files", 1)),
    "cold": ("row shards, cold cache, `--no-sync`", None),
    "cold durable": ("the same, durable", None),
    "1 GB tensors": ("2.3 GB with two tensors of 1 GB, `--no-sync`", None),
    "20 GB": ("20 GB, cold cache, durable", None),
    "start-up": ("start-up", None),
    "save": ("`save`, FSDP2, 2 ranks", ("raw write and fsync", 1 / 1.15)),
    "load on 2 ranks": ("`load` of that on 2 ranks", ("dcp.load", 2.5)),
    "load on 3 ranks": ("on 3 ranks", ("dcp.load", 2.5)),
    "load on 2 ranks, cold": ("on 2 ranks, cold cache", None),
    "background pause": ("pause for a repeated background `save`", ("memcpy", 1 / 1.5)),
    "save to one file": ("`save` to one safetensors file, 2 ranks", ("gather and save_file", 2.5)),
}


def _verdict(found, target):
    if target is None:
        return ""
    (_, ours), *others = found.items()
    peer, wanted = target
    theirs = found[peer]["seconds"] if peer in found else min(o["seconds"] for n, o in others if "bare" not in n)
    ratio = theirs / ours["seconds"]
    if wanted >= 1:
        words = f"{ratio:.1f}x as fast; target {wanted:g}x"
    else:
        words = f"{1 / ratio:.2f}x the time; target {1 / wanted:g}x"
    return words if ratio >= wanted else f"**missed**: {words}"


def table(rows):
    lines = ["| work | contender | seconds (range) | memory | against the target |", "|---|---|---|---|---|"]
    for row, (title, target) in ROWS.items():
        for number, (label, one) in enumerate(rows.get(row, {}).items()):
            seconds = f"{one['seconds']:.2f} ({one['least']:.2f}-{one['most']:.2f})"
            first = (title, _verdict(rows[row], target)) if number == 0 else ("", "")
            lines.append(f"| {first[0]} | {label} | {seconds} | {one['bytes'] / 1e6:,.0f} MB | {first[1]} |")
    return "\n".join(lines)


def growth(jobs):
    lines = [
        "| seconds | " + " | ".join(f"{int(ranks):,} ranks" for ranks in jobs) + " |",
        "|---" * (len(jobs) + 1) + "|",
    ]
    for label in next(iter(jobs.values()), ()):
        lines.append(f"| {label} | " + " | ".join(f"{job[label]:.2f}" for job in jobs.values()) + " |")
    return "\n".join(lines)


def chart(found):
    import matplotlib.pyplot as plt

    found = {label: one for label, one in found.items() if "bare" not in label}
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "unshard", "font.size": 11})
    figure, axes = plt.subplots(1, 2, figsize=(9, 2.1), sharey=True, layout="constrained")
    colours = ["#1f6feb", *["#9aa4af"] * (len(found) - 1)]
    panels = (("time", "seconds", 1, "{:.1f} s"), ("peak memory", "bytes", 1e6, "{:,.0f} MB"))
    for axis, (title, key, unit, form) in zip(axes, panels, strict=True):
        bars = axis.barh(list(found), [one[key] / unit for one in found.values()], color=colours)
        axis.bar_label(bars, fmt=form, padding=4)
        axis.set(title=title, xticks=[])
        axis.margins(x=0.25)
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    axes[0].invert_yaxis()
    figure.suptitle("A 2.2 GB checkpoint from 4 ranks, to one file")
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


def main():
    results = json.loads(RESULTS.read_text())
    page = (DOCS / "performance.md").read_text()
    blocks = {"machine": results["machine"], "table": table(results["rows"]), "growth": growth(results["large job"])}
    for name, text in blocks.items():
        page = re.sub(
            rf"(<!-- {name} -->\n).*?(<!-- end -->)", lambda m, t=text: f"{m[1]}{t}\n{m[2]}", page, flags=re.S
        )
    (DOCS / "performance.md").write_text(page)
    chart(results["rows"]["rows"])


if __name__ == "__main__":
    main()
