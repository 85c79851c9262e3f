#!/usr/bin/env python3
"""Draw docs/speed.svg and rewrite the tables of docs/benchmarks.md from h100.jsonl. It needs matplotlib.

usage: report.py
"""

import json
import re
from collections.abc import Iterable, Iterator

from matplotlib import pyplot

from compare import HERE, OURS, Rows, fastest_rival, judge, read

DOCS, RESULTS = HERE.parents[2] / "docs", HERE / "h100.jsonl"
WORKLOADS = {w["name"]: w for w in json.loads((HERE / "workloads.json").read_text())["workloads"]}
TARGETS = json.loads((HERE / "targets.json").read_text())
Table = Iterator[Iterable[object]]


def family(name: str) -> str:
    if re.match("moe_layer|serve_|experts_|model_", name):
        return "layer"
    return "gemm" if re.match("fprop|dgrad|wgrad", WORKLOADS[name]["op"]) else "memory"


def over(rows: Rows, peer: str | None) -> str:
    return f"{rows[peer]['us'] / rows[OURS]['us']:.3f}" if peer is not None and peer in rows else ""


def target(name: str, rows: Rows) -> str:
    """The targets that these tables' own peers can be held against. The layer's are set against other rivals."""
    words = {"over_peers": "x peer", "of_copy": "of copy", "of_dense": "of dense"}
    wanted = {kind: least for kind, least in TARGETS.get(name, {}).items() if kind in words}
    text = ", ".join(f"{least} {words[kind]}" for kind, least in wanted.items())
    return text + ("" if not wanted or judge(rows, rows, wanted)[0] else ", **missed**")


def memory(results: dict[str, Rows]) -> Table:
    yield "Workload", "µs", "GB/s", "Of copy", "Over the peer", "Target"
    for name, rows in results.items():
        if family(name) == "memory" and name in TARGETS:
            ratios = over(rows, "copy"), over(rows, fastest_rival(rows))
            yield f"`{name}`", rows[OURS]["us"], rows[OURS]["gb_s"], *ratios, target(name, rows)


def awkward(results: dict[str, Rows]) -> Table:
    neighbours = {
        "block_1x128/4096_even_groups": "block_1x128/128_even_groups",
        "pad/1024_groups": "pad/128_groups",
        "pad/8192_groups": "pad/128_groups",
        "pad/2560_even_groups": "pad/256_even_groups",
        "pad/25600_even_groups": "pad/2560_even_groups",
        "pad/102400_even_groups": "pad/10240_even_groups",
        "pad/4099_cols": "pad/4096_cols",
        "pad/13_cols": "pad/16_cols",
        "cast_transpose/16387x7171": "cast_transpose/16384x7168",
        "block_1x128/16387x7168": "block_1x128/16384x7168",
        "block_1x128/16387x7171": "block_1x128/16384x7168",
    }
    yield "Input", "µs", "Neighbour", "µs", "Ratio"
    for name, neighbour in neighbours.items():
        own, other = results[name][OURS], results[neighbour][OURS]
        yield f"`{name}`", own["us"], f"`{neighbour}`", other["us"], f"{own['gb_s'] / other['gb_s']:.2f}"


def gemm(results: dict[str, Rows]) -> Table:
    yield "Workload", "µs", "TFLOP/s", "Of dense", "Fastest peer", "Over it", "Target", "Portable, µs", "CUTLASS, µs"
    for name, rows in results.items():
        if family(name) == "gemm":
            ours, rival = rows[OURS], fastest_rival(rows)
            others = (round(rows[p]["us"]) if p in rows else "" for p in (f"{OURS}-portable", f"{OURS}-cutlass"))
            against = over(rows, "dense"), rival or "", over(rows, rival), target(name, rows)
            yield f"`{name}`", ours["us"], ours["tflop_s"], *against, *others


def training(results: dict[str, Rows]) -> Table:
    """The steps of layers.json in each precision, against SonicMoE's in BF16."""
    yield "Workload", "µs", "Activations, MiB", "SonicMoE, µs", "Over it", "Over our BF16"
    for model in ("qwen3", "deepseek", "granite"):
        bf16 = results.get(f"moe_layer/{model}", {})
        for name in (f"moe_layer{kind}/{model}" for kind in ("", "_fp8", "_fp8_blockwise", "_fp8_cast")):
            if ours := results.get(name, {}).get(OURS):
                ratios = (f"{bf16[peer]['us'] / ours['us']:.2f}" if peer in bf16 else "" for peer in ("sonic", OURS))
                yield f"`{name}`", ours["us"], ours["activation_mib"], bf16.get("sonic", {}).get("us", ""), *ratios


def serving(results: dict[str, Rows]) -> Table:
    """The served layers of layers.json, and what routers.json adds to one token."""
    yield "Workload", "µs", "GB/s", "Batch-invariant, µs", "Fastest peer", "Over it", "Target"
    by_tokens = sorted(results, key=lambda name: re.sub(r"/\d+$", lambda tokens: tokens[0].rjust(9), name))
    for name in by_tokens:
        if name.startswith("serve_") and OURS in (rows := results[name]):
            rival, invariant = fastest_rival(rows), rows.get(f"{OURS}-invariant", {}).get("us", "")
            against = (rival, over(rows, rival), target(name, rows)) if rival else ("", "", "")
            yield f"`{name}`", rows[OURS]["us"], rows[OURS]["gb_s"], invariant, *against


def awkward_gemm(results: dict[str, Rows]) -> Table:
    pairs = [
        ("fprop/4100_deep", "fprop/4096_deep", "tflop_s"),
        ("fprop/4099_deep", "fprop/4096_deep", "tflop_s"),
        ("fprop/shifted", "fprop/4096_deep", "tflop_s"),
        ("dgrad/shifted", "dgrad/unshifted", "tflop_s"),
        ("wgrad/shifted", "wgrad/unshifted", "tflop_s"),
        ("fprop_fp8/3080_deep", "fprop_fp8/3072_deep", "tflop_s"),
        ("wgrad/512x512", "wgrad/2048x2048", "tflop_s"),
        ("fprop/16_rows_2048_wide", "fprop/16_rows_16896_wide", "gb_s"),
        ("fprop/8192_groups_of_8", "fprop/128_groups_of_8", "gb_s"),
    ]
    yield "Input", "µs", "Neighbour", "µs", "Ratio", "Of"
    for name, neighbour, rate in pairs:
        own, other = results[name][OURS], results[neighbour][OURS]
        ratio, unit = f"{own[rate] / other[rate]:.2f}", "GB/s" if rate == "gb_s" else "TFLOP/s"
        yield f"`{name}`", own["us"], f"`{neighbour}`", other["us"], ratio, unit


def layer(results: dict[str, Rows]) -> Table:
    yield "Workload", "Run by", "µs", "TFLOP/s", "Peak, MiB", "Of that, activations", "Over the peer"
    for name, rows in results.items():
        if family(name) == "layer":
            for peer, row in sorted(rows.items()):
                figures = (row.get(key, "") for key in ("us", "tflop_s", "peak_mib", "activation_mib"))
                yield f"`{name}`", peer, *figures, over(rows, fastest_rival(rows)) if peer == OURS else ""


def narrow(results: dict[str, Rows]) -> Table:
    """The products of narrow.json, each against the BF16 one whose name it extends."""
    formats = ["mxfp4_weights", "nvfp4_weights", "nvfp4", "mxfp8"]
    yield "Workload", *(f"`{name}`" for name in formats)
    for plain in (f"{op}/{model}" for model in ("qwen3", "deepseek") for op in ("fprop", "dgrad", "wgrad")):
        ours = (results.get(f"{plain}/{name}", {}).get(OURS) for name in formats)
        yield f"`{plain}`", *(f"{results[plain][OURS]['us'] / row['us']:.2f}" if row else "" for row in ours)


def pytorch(measured: dict[str, Rows]) -> Table:
    yield "Workload", "µs", "MiB", "Fastest peer", "Its µs", "Its MiB", "Over it", "Target"
    for name in TARGETS:
        if name.startswith(("experts_", "model_step")) and OURS in (rows := measured[name]):
            rival = fastest_rival(rows)
            ours, theirs = ((round(row["us"]), row["extra_mib"]) for row in (rows[OURS], rows[rival or OURS]))
            yield f"`{name}`", *ours, rival, *theirs, over(rows, rival), target(name, rows)


def markdown(table: Table) -> str:
    head, *body = ([*map(str, row)] for row in table)
    rules = [
        "--:" if all(re.fullmatch(r"[\d.]*", cell) for cell in cells) else "---" for cells in zip(*body, strict=True)
    ]
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, rules, *body))


def chart(results: dict[str, Rows]) -> None:
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": OURS, "font.size": 8})
    figure, panels = pyplot.subplots(1, 3, figsize=(12, 4.6), layout="constrained")
    titles = {"Padding, casts and transforms": "memory", "Grouped GEMM": "gemm", "Layers and models": "layer"}
    for panel, (title, wanted) in zip(panels, titles.items(), strict=True):
        chosen = {name: rows for name, rows in results.items() if family(name) == wanted and fastest_rival(rows)}
        ratios = [float(over(rows, fastest_rival(rows))) for rows in chosen.values()]
        bars = panel.barh([*chosen], ratios, color=["#2a78b5" if ratio >= 1 else "#d9822b" for ratio in ratios])
        panel.bar_label(bars, fmt="%.2f", padding=2)
        panel.axvline(1, color="black", linewidth=0.8, zorder=0)
        panel.set(title=title, xlabel="Speed over the fastest peer, on an H100")
        panel.margins(x=0.1, y=0.01)
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


def main() -> None:
    measured = read([RESULTS])
    results = {name: measured[name] for name in WORKLOADS if OURS in measured[name]}
    page = (DOCS / "benchmarks.md").read_text()
    of_workloads = [(table, results) for table in (memory, gemm, layer)]
    of_all = [(table, measured) for table in (awkward, awkward_gemm, narrow, training, serving, pytorch)]
    for table, lines in of_workloads + of_all:
        page = re.sub(rf"(<!-- {table.__name__} -->\n)(\|.*\n)*", rf"\g<1>{markdown(table(lines))}", page)
    (DOCS / "benchmarks.md").write_text(page)
    chart(results | {name: measured[name] for name in TARGETS})


if __name__ == "__main__":
    main()
