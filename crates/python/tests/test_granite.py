"""A real model, which is a download of 2.6 GB."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusewire  # noqa: F401

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"


@torch.no_grad()
def test_granite_gives_the_eager_logits_within_bf16s_error(device: str) -> None:
    try:
        tokens = AutoTokenizer.from_pretrained(NAME)("The capital of France is", return_tensors="pt").to(device)
        model = AutoModelForCausalLM.from_pretrained(NAME, experts_implementation="fusewire", device_map=device)
    except OSError as error:
        pytest.skip(f"{NAME} could not be downloaded: {error}")
    assert model.dtype == torch.bfloat16
    ours = model(**tokens).logits
    model.set_experts_implementation("eager")
    eager, exact = model(**tokens).logits, model.float()(**tokens).logits

    # BF16's error is how far the eager code is from itself in F32.
    bf16_error, our_error = ((logits - exact).norm() / exact.norm() for logits in (eager, ours))
    print(f"off by {our_error:.4f}, and the eager code by {bf16_error:.4f}")
    assert our_error <= 1.5 * bf16_error and ours[0, -1].argmax() == exact[0, -1].argmax()
