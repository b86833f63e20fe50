"""Times `torch._grouped_mm` for pytorch.rs: a line of JSON in for each question, and one of seconds out."""

import json
import sys
import time

import torch

grouped_mm = torch._grouped_mm
SAMPLES = 10


def eighths(*shape: int) -> torch.Tensor:
    """The values that our side multiplies. The card's clock depends on them."""
    values = torch.randint(-16, 16, shape, device="cuda", dtype=torch.int8)
    return (values + (values >= 0)).to(torch.bfloat16) / 8


def replay(graph: torch.cuda.CUDAGraph, seconds: float) -> float:
    """The mean time of replays, each waited for, over about so long."""
    start, count = time.perf_counter(), 0
    while count == 0 or time.perf_counter() - start < seconds:
        graph.replay()
        torch.cuda.synchronize()
        count += 1
    return (time.perf_counter() - start) / count


def measure(experts: int, n: int, k: int, transposed: bool, layers: list[list[int]]) -> list[float]:
    rows = eighths(len(layers[0]), k)
    calls = []
    for ids in layers:
        weights = eighths(experts, n, k).transpose(1, 2) if transposed else eighths(experts, k, n)
        # The rows count as sorted already.
        ends = torch.bincount(torch.tensor(ids), minlength=experts).cumsum(0)
        calls.append((weights, ends.to("cuda", torch.int32)))
    grouped_mm(rows, calls[0][0], offs=calls[0][1])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [grouped_mm(rows, weights, offs=ends) for weights, ends in calls]

    replay(graph, 0.02)
    samples = [replay(graph, 0.006) for _ in range(SAMPLES)]
    expected = rows[-1].double() @ calls[-1][0][max(layers[-1])].double()
    assert torch.equal(results[-1][-1], expected.to(torch.bfloat16)), "wrong result"
    return samples


torch.cuda.init()
print("ready")
for line in sys.stdin:
    print(json.dumps(measure(**json.loads(line))))
