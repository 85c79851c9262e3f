#!/usr/bin/env python3
"""Take real data from one expert layer of IBM's granite-3.1-1b-a400m-instruct, on the CPU.

`counts` prints how many tokens each expert gets. `export` writes a folder of 27 MiB, which is not to be committed:

  config.json, model.safetensors   a checkpoint that has only the layer's first eight experts, and their router
  step.safetensors                 the layer's input x, the gradient dy of the model's loss, and ids and gates as F32.
                                   The ids of the other experts are -1
"""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
SEQUENCE, KEPT_EXPERTS = 768, 8


def sequences(files: list[Path], count: int) -> torch.Tensor:
    text = "\n\n".join(file.read_text(encoding="utf-8") for file in files)
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[0]
    if len(tokens) < count * SEQUENCE:
        raise SystemExit(f"the text has {len(tokens)} tokens, but {count * SEQUENCE} are needed")
    return tokens[: count * SEQUENCE].view(count, SEQUENCE)


def print_counts(layer: int, tokens: torch.Tensor) -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, num_hidden_layers=layer + 1).model
    counts = torch.zeros(model.config.num_local_experts, dtype=torch.long)

    def count(_: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        counts.add_(inputs[1].flatten().bincount(minlength=len(counts)))

    model.layers[layer].block_sparse_moe.experts.register_forward_pre_hook(count)
    with torch.no_grad():
        for sequence in tokens:
            model(sequence[None], use_cache=False)
    print(json.dumps(counts.tolist()))


def export(layer: int, tokens: torch.Tensor, folder: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    block = model.model.layers[layer].block_sparse_moe
    seen: dict[str, torch.Tensor] = {}

    def watch(_: torch.nn.Module, inputs: tuple[torch.Tensor, ...], y: torch.Tensor) -> None:
        seen.update(zip(["x", "ids", "gates"], inputs, strict=True), y=y.requires_grad_())

    block.experts.register_forward_hook(watch)
    (dy,) = torch.autograd.grad(model(tokens, labels=tokens, use_cache=False).loss, seen["y"])
    ids = seen["ids"].where(seen["ids"] < KEPT_EXPERTS, -1)
    step = {"x": seen["x"].bfloat16(), "dy": dy.bfloat16(), "ids": ids.float(), "gates": seen["gates"]}
    weights = {
        "input_linear": block.experts.gate_up_proj,
        "output_linear": block.experts.down_proj,
        "router.layer": block.router.weight,
    }

    folder.mkdir(parents=True, exist_ok=True)
    prefix = f"model.layers.{layer}.block_sparse_moe"
    save_file(
        {f"{prefix}.{name}.weight": t[:KEPT_EXPERTS].bfloat16() for name, t in weights.items()},
        folder / "model.safetensors",
    )
    save_file({name: t.contiguous() for name, t in step.items()}, folder / "step.safetensors", {"layer": prefix})
    model.config.num_experts_per_tok //= model.config.num_local_experts // KEPT_EXPERTS
    model.config.num_local_experts, model.config.dtype = KEPT_EXPERTS, torch.bfloat16
    model.config.save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["counts", "export"])
    parser.add_argument("text", type=Path, nargs="+", help="files of text to feed the model")
    parser.add_argument("--layer", type=int, default=12)
    parser.add_argument("--sequences", type=int, default=16, help=f"for counts: how many, of {SEQUENCE} tokens each")
    parser.add_argument("--out", type=Path, default=Path("target/granite"), help="for export: the folder")
    arguments = parser.parse_args()
    if arguments.command == "counts":
        print_counts(arguments.layer, sequences(arguments.text, arguments.sequences))
    else:
        export(arguments.layer, sequences(arguments.text, 1), arguments.out)


if __name__ == "__main__":
    main()
