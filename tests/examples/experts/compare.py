"""Checks the `experts` example against the same layer in PyTorch.

usage: python3 compare.py COMMAND

COMMAND starts the example.
"""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors import safe_open


def layer(x: torch.Tensor, router: torch.Tensor, up: torch.Tensor, down: torch.Tensor, top_k: int) -> torch.Tensor:
    logits, ids = (x @ router.T).topk(top_k)
    shares, y = logits.softmax(-1), torch.zeros_like(x)
    for expert in ids.unique():
        tokens, ranks = (ids == expert).nonzero(as_tuple=True)
        gate, rest = (x[tokens] @ up[expert].T).chunk(2, -1)
        rows = (torch.nn.functional.silu(gate) * rest) @ down[expert].T
        y.index_add_(0, tokens, shares[tokens, ranks, None] * rows)
    return y


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "layer.safetensors")
        subprocess.run([*shlex.split(sys.argv[1]), path], check=True)
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name).float() for name in file.keys()}
            top_k = int(file.metadata()["top_k"])
    found = tensors.pop("y")
    expected = layer(**tensors, top_k=top_k)
    largest = expected.abs().max().item()
    # PyTorch works in f32 here, so the difference is the example's roundings to bf16.
    torch.testing.assert_close(found, expected, rtol=0, atol=largest / 64)
    print(f"PyTorch agrees within {(found - expected).abs().max():.1e}, for results up to {largest:.2f}.")


if __name__ == "__main__":
    main()
