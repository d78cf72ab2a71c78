"""Turns results.json into the tables of docs/performance.md, and the README's chart and figures."""

import json
import re
import textwrap
from pathlib import Path

from benchmarks import FLOORS, RESULTS

DOCS = Path(__file__).parents[1] / "docs"
# For each row: what it is, and the contender that it is compared with beside its floors.
ROWS = {
    "cold durable": ("**the default command**: DCP, 4 ranks, row shards, to safetensors; cold cache", "dcp_to_torch"),
    "durable": ("the same, warm cache", None),
    "rows": ("the same, `--no-sync`", "dcp_to_torch"),
    "bf16": ("the same, cast to bf16", None),
    "columns": ("column shards, `--no-sync`", "dcp_to_torch"),
    "with Adam": ("only the model, out of 6.5 GB with Adam state", "unshard, 2.2 GB model alone"),
    "small tensors": ("10,000 small tensors, 4 ranks, `--no-sync`", "dcp_to_torch"),
    "ZeRO-3": ("ZeRO-3, 1.3 GB of weights, `--no-sync`", "zero_to_fp32.py"),
    "sharded safetensors": ("PyTorch's sharded safetensors, `--no-sync`", "consolidate_safetensors_files"),
    "cold durable average": ("`average` of five such DCP checkpoints; cold cache", None),
    "durable average": ("the same, warm cache", None),
    "average": ("the same, `--no-sync`", None),
    "torchtitan": ("torchtitan's Llama to an `hf` folder, `--no-sync`", "unshard, its own layout"),
    "fp8": ("a Llama of 2 GB in bf16, `--quantize fp8 --no-sync`", "a script in torch"),
    "mxfp4": ("a gpt-oss of 2 GB in bf16, `--quantize mxfp4 --no-sync`", "a script in torch"),
    "1 GB tensors": ("2.3 GB with two tensors of 1 GB, `--no-sync`", None),
    "20 GB": ("20 GB, cold cache, durable", None),
    "start-up": ("start-up", None),
    "S3": ("row shards in S3, on loopback", "DCP's fsspec reader"),
    "save": ("`save`, FSDP2, 2 ranks", "dcp.save"),
    "load on 2 ranks": ("`load` of that on 2 ranks", "dcp.load"),
    "load on 3 ranks": ("on 3 ranks", "dcp.load"),
    "load on 2 ranks, cold": ("on 2 ranks, cold cache", None),
    "load experts": ("`load` of a 1.7 GB Qwen3-MoE folder, FSDP2, 2 ranks", None),
    "background pause": ("pause for a repeated background `save`", "dcp.async_save"),
    "background pause, DDP": ("the same under DDP, 1.6 GB with Adam state", None),
    "Trainer": ("pause for a checkpoint of the Trainer, 2 GB with Adam state", "the Trainer's own"),
    "save to one file": ("`save` to one safetensors file, 2 ranks", "gather and save_file"),
    "stream": ("`stream` to every rank, FSDP2, 2 ranks", "loop of full_tensor()"),
}


LARGE_ROWS = {
    "128 ranks": ("the model out of DCP, 128 ranks, with Adam", "torch's read_metadata alone"),
    "1,024 ranks": ("the same, 1,024 ranks", None),
    "save at 1,024 ranks": ("`save`, rank 0's work at 1,024 ranks", None),
    "save at 1,024 ranks, Adam": ("the same, with Adam", None),
    "save at 1,024 ranks, like=": ("the model alone, with `like=`", None),
    "save on 16 ranks": ("`save`, a real job of 16 ranks", "dcp.save"),
}
CARD_ROWS = {
    "card save": ("`save`, `sync=False`", None),
    "card load": ("`load` of that", None),
    "card folder": ("a Hugging Face folder into the model", "safetensors"),
    "stream": ("`stream` to the card", "loop of full_tensor()"),
    "card pause": ("pause for a repeated background `save`", None),
    "card pause with overlap": ("the same, with overlap", None),
    "card step": ("a training step during a background write", None),
}
CHUNKS_PER_RANK = 3300


def _ratio(ours, other):
    ratio = other["seconds"] / ours["seconds"]
    if ratio >= 1:
        return f"{ratio:.1f}x as fast"
    return f"{1 / ratio:.{2 if ratio > 0.1 else 0}f}x the time"


def _megabytes(one):
    return "" if one["bytes"] is None else f"{one['bytes'] / 1e6:,.0f} MB"


def table(rows, titles=ROWS | LARGE_ROWS):
    lines = ["| work | contender | seconds (range) | memory | the first, against this |", "|---|---|---|---|---|"]
    for row, (title, peer) in titles.items():
        for number, (label, one) in enumerate(rows.get(row, {}).items()):
            spread = f" ({one['least']:.2f}-{one['most']:.2f})" if one["least"] < one["most"] else ""
            ours = next(iter(rows[row].values()))
            ratio = _ratio(ours, one) if label == peer or label.startswith(FLOORS) else ""
            cells = ("" if number else title, label, f"{one['seconds']:.2f}{spread}", _megabytes(one), ratio)
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def memory_bound(rows):
    few, many = (rows[row]["unshard"]["bytes"] for row in ("128 ranks", "1,024 ranks"))
    per_chunk = (many - few) / (CHUNKS_PER_RANK * (1024 - 128))
    constant = few - per_chunk * CHUNKS_PER_RANK * 128
    return f"about {round(constant / 1e7) * 10} MB, plus {per_chunk:.0f} bytes for each chunk"


def headline(rows):
    ours, copy, peer = (rows["cold durable"][label] for label in ("unshard", "cp -r and sync", "dcp_to_torch"))
    warm = rows["rows"]["dcp_to_torch"]["seconds"] / rows["rows"]["unshard"]["seconds"]
    small, large = rows["20 GB"]["unshard"], rows["1,024 ranks"]["unshard"]
    return _filled(
        "By default a conversion checks the checksums and syncs its result to the disk. On two cores and from a cold "
        f"cache, 2.2 GB from four ranks takes {ours['seconds']:.1f} s and {_megabytes(ours)}. `cp -r` and `sync` take "
        f"{copy['seconds']:.1f} s; PyTorch's own converter takes {peer['seconds']:.1f} s and {_megabytes(peer)}, and "
        f"does not sync. From a warm cache and with `--no-sync`, unshard is {warm:.0f} times as fast as that. A "
        f"checkpoint of 20 GB needs {_megabytes(small)}, and one of 1,024 ranks and 3.4 million chunks "
        f"{_megabytes(large)}."
    )


def _filled(text):
    return textwrap.fill(text, 120, break_on_hyphens=False)


def chart(found):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "unshard", "font.size": 11})
    figure, axes = plt.subplots(1, 2, figsize=(9, 2.4), sharey=True, layout="constrained")
    colours = ["#1f6feb", *["#9aa4af"] * (len(found) - 1)]
    panels = (("time", "seconds", 1, "{:.1f} s"), ("peak memory", "bytes", 1e6, "{:,.0f} MB"))
    for axis, (title, key, unit, form) in zip(axes, panels, strict=True):
        bars = axis.barh(list(found), [one[key] / unit for one in found.values()], color=colours)
        axis.bar_label(bars, fmt=form, padding=4)
        axis.set(title=title, xticks=[])
        axis.margins(x=0.25)
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    axes[0].invert_yaxis()
    figure.suptitle("A 2.2 GB checkpoint from 4 ranks, to one file, from a cold cache")
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


def _rewrite(path, **blocks):
    page = path.read_text()
    for name, text in blocks.items():
        block = rf"(<!-- {name} -->\n).*?(<!-- end -->)"
        page = re.sub(block, lambda match, text=text: f"{match[1]}{text}\n{match[2]}", page, flags=re.S)
    path.write_text(page)


def main():
    results = json.loads(RESULTS.read_text())
    rows, (machine, *others) = results["rows"], set(results["machines"].values())
    if others:
        raise SystemExit("The rows are from several machines, so the docs stay as they are. Measure all on this one.")
    _rewrite(
        DOCS / "performance.md",
        machine=machine,
        table=table(rows, ROWS),
        large=table(rows, LARGE_ROWS),
        memory=f"Converting a DCP checkpoint on a disk takes **{memory_bound(rows)}**.",
    )
    _rewrite(DOCS.parent / "README.md", speed=headline(rows))
    chart(rows["cold durable"])


if __name__ == "__main__":
    main()
