"""Calls the `c_library` example from PyTorch and CuPy, checks the products, and times a batch. Complex
products are checked against NumPy.

usage: python3 check.py LIBRARY

LIBRARY is the built example, libc_library.so. This needs a GPU, and versions of both libraries whose
`__dlpack__` takes `max_version`.
"""

import ctypes
import statistics
import sys
import time
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_double, c_int, c_uint32, c_void_p, py_object
from typing import Any

FRESH, USED = b"dltensor_versioned", b"used_dltensor_versioned"
CUDA = 2

python = ctypes.pythonapi
get_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", python))
set_name = ctypes.PYFUNCTYPE(c_int, py_object, c_char_p)(("PyCapsule_SetName", python))
new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", python))

library = ctypes.CDLL(sys.argv[1])
library.matmul.argtypes, library.matmul.restype = [c_void_p] * 3, c_void_p
library.matmul_into.argtypes, library.matmul_into.restype = [c_void_p] * 4, c_bool
library.complex_gemm.argtypes = [c_double * 4, c_uint32] + [c_void_p] * 4
library.complex_gemm.restype = c_bool
library.last_error.restype = c_char_p


def take(tensor: Any) -> int:
    """The tensor's struct. We work on the producer's own stream, so it need not synchronize."""
    capsule = tensor.__dlpack__(stream=-1, max_version=(1, 1))
    pointer = get_pointer(capsule, FRESH)
    set_name(capsule, USED)
    return pointer


class Product:
    """A result, for one `from_dlpack` on the stream that made it."""

    def __init__(self, a: Any, b: Any, stream: int) -> None:
        self.pointer = library.matmul(take(a), take(b), stream)
        if not self.pointer:
            raise RuntimeError(library.last_error().decode())

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, 0

    def __dlpack__(self, **_: Any) -> Any:
        return new_capsule(self.pointer, FRESH, None)


def matmul_into(a: Any, b: Any, c: Any, stream: int) -> None:
    if not library.matmul_into(take(a), take(b), take(c), stream):
        raise RuntimeError(library.last_error().decode())


def check_torch() -> None:
    import torch

    def current() -> int:
        return torch.cuda.current_stream().cuda_stream

    def matmul(a: Any, b: Any) -> Any:
        return torch.from_dlpack(Product(a, b, current()))

    def whole(*shape: int) -> Any:
        return torch.randint(-4, 5, shape, device="cuda").float()

    def seconds(step: Callable[[], Any]) -> float:
        def once() -> float:
            torch.cuda.synchronize()
            start = time.perf_counter()
            step()
            torch.cuda.synchronize()
            return time.perf_counter() - start

        return statistics.median(once() for _ in range(21))

    # The first side takes our own kernel, and the second cuBLAS.
    for side in 4, 160:
        for name, stream in ("default", torch.cuda.default_stream()), ("side", torch.cuda.Stream()):
            with torch.cuda.stream(stream):
                for _ in range(3):
                    a, b = whole(500, side, side), whole(side, side).T
                    expected = a @ b
                    # The operand is still to be written, and is freed and reused at once.
                    torch.cuda._sleep(50_000_000)
                    found = matmul(a + 0, b)
                    torch.full_like(a, float("nan"))
                    assert torch.equal(found, expected), f"side {side} on the {name} stream"
            torch.cuda.synchronize()

        a, b, graph = whole(500, side, side), whole(side, side), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            c = torch.empty_like(a)
            matmul_into(2 * a, b, c, current())
            c += 1
        for _ in range(3):
            a.copy_(whole(*a.shape))
            graph.replay()
            assert torch.equal(c, 2 * a @ b + 1), f"side {side} in a graph"
        library.forget_graphs()
    print("PyTorch: right on its default stream, on a side stream and in a graph.")

    a, b = whole(4_000_000, 4, 4), whole(4_000_000, 4, 4)
    assert torch.equal(matmul(a, b), torch.bmm(a, b))
    ours, theirs = seconds(lambda: matmul(a, b)), seconds(lambda: torch.bmm(a, b))
    print(f"Four million 4×4 products: {ours * 1e6:.0f} µs, {theirs / ours:.1f} × torch.bmm (target 20).")


def check_complex() -> None:
    import numpy
    import torch

    random = numpy.random.default_rng(0)

    def draw(dtype: Any, *shape: int) -> Any:
        """A tensor on the device: dense, transposed, with its axes in any order, or with a step of two."""
        kind, rank = random.integers(5), len(shape)
        order = {2: [*range(rank - 2), rank - 1, rank - 2], 3: random.permutation(rank)}.get(kind, range(rank))
        dense = torch.randn(*(shape[axis] for axis in order), 1 + (kind == 4), dtype=dtype, device="cuda")
        return dense[..., 0].permute(*numpy.argsort(order).tolist())

    worst = {}
    for turn in range(600):
        dtype, epsilon = [(torch.complex64, 2**-23), (torch.complex128, 2**-52)][turn % 2]
        most = [(6, 6, 6, 90), (32, 32, 32, 20), (300, 300, 300, 3), (8, 8, 9000, 4), (9000, 8, 8, 2)][turn % 5]
        m, n, k, outer, inner = (int(random.integers(1, it + 1)) for it in (*most, most[3]))
        a, b = (
            draw(dtype, *[(outer, inner), (outer, 1), (1, inner)][random.integers(3)], *sides).expand(outer, inner, *sides)
            for sides in [(m, k), (k, n)]
        )
        c, conjugates = draw(dtype, outer, inner, m, n), int(random.integers(4))
        parts = random.standard_normal(4).astype("float32").astype("float64")
        (alpha, beta), (x, y, old) = parts.view("complex128"), (it.cpu().numpy().astype("complex128") for it in (a, b, c))
        expected = alpha * ((x.conj() if conjugates & 1 else x) @ (y.conj() if conjugates & 2 else y)) + beta * old
        stream = torch.cuda.current_stream().cuda_stream
        if not library.complex_gemm((c_double * 4)(*parts), conjugates, take(a), take(b), take(c), stream):
            raise RuntimeError(library.last_error().decode())
        size = abs(alpha) * (abs(x) @ abs(y)) + abs(beta * old)
        error = (abs(c.cpu().numpy() - expected) / size).max() / epsilon
        assert error < 16, f"{error} roundings for {a.shape} {a.stride()} and {b.shape} {b.stride()} in {dtype}"
        worst[dtype] = max(worst.get(dtype, 0), round(float(error), 1))
    print(f"NumPy: 600 complex batches agree. The largest errors, in roundings of their terms' sum, are {worst}.")


def check_cupy() -> None:
    import cupy

    for stream in cupy.cuda.Stream.null, cupy.cuda.Stream.ptds, cupy.cuda.Stream(non_blocking=True):
        with stream:
            a, b = cupy.random.randint(-4, 5, (2, 1000, 8, 8)).astype("float32")
            found = cupy.from_dlpack(Product(a, b, stream.ptr))
            assert bool((found == a @ b).all()), f"on {stream}"
            # The stream must outlive the result.
            del found
    print("CuPy: right on both default streams and on one of its own.")


if __name__ == "__main__":
    check_torch()
    check_complex()
    check_cupy()
