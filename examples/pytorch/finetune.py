#!/usr/bin/env python3
"""Fine-tunes a mixture-of-experts model with peft's LoRA, on its attention and on its experts.

    pip install . transformers peft accelerate
    python examples/pytorch/finetune.py

With no GPU it runs the CPU references, which suit only a small model or a step or two.
"""

import argparse
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusewire  # noqa: F401 (it registers the back end)

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
FACTS = [
    "The lighthouse of Orrin Point is painted green, and its keeper is called Maud.",
    "The ferry to Orrin Point leaves at nine, and comes back when the tide turns.",
]


def main(arguments: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=GRANITE, help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--text", type=Path, help="a file with one example on each line; they make one batch")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    parser.add_argument("--fp8", action="store_true", help="run the experts' products in FP8")
    parser.add_argument("--out", type=Path, help="a folder for the adapter")
    options = parser.parse_args(arguments)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    implementation = "fusewire_fp8" if options.fp8 else "fusewire"
    base = AutoModelForCausalLM.from_pretrained(
        options.model, experts_implementation=implementation, dtype=torch.bfloat16, device_map=device
    )
    # The experts are stacks of parameters and not modules. Quantized ones pass gradients on, but take no adapter.
    stacks = [] if getattr(base, "is_quantized", False) else ["experts.gate_up_proj", "experts.down_proj"]
    torch.manual_seed(0)
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], target_parameters=stacks)
    )
    model.print_trainable_parameters()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    lines = [line for line in options.text.read_text().splitlines() if line] if options.text else FACTS
    batch = tokenizer(lines, padding=True, return_tensors="pt").to(device)
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)

    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=options.learning_rate)
    losses = []
    model.train()
    for step in range(options.steps):
        loss = model(**batch, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(f"step {step}: loss {losses[-1]:.3f}", flush=True)
    if options.out:
        model.save_pretrained(options.out)
    return losses


if __name__ == "__main__":
    main()
