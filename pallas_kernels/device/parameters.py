"""Makes a `Size` a parameter of the kernel that uses it.

Mosaic's host function loads each operand's address from a table, and whatever the kernel takes from that function
becomes a parameter. So a size is loaded from further down the same table, and whoever launches the kernel supplies it.
"""

from typing import Any

from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from pallas_kernels.core import sizes
from pallas_kernels.device.mosaic_private import lower_scalar


def scalar(size: Any, bits: int) -> ir.Value:
    """Returns a size or an int as a value, while a kernel is being lowered."""
    kind = ir.IntegerType.get_signless(bits)
    if not isinstance(size, sizes.Size):
        return mgpu.c(size, kind)
    if not -(2 ** (bits - 1)) <= size < 2 ** (bits - 1):
        raise OverflowError(f"a size of {size} does not fit in {bits} bits")
    launch = ir.InsertionPoint.current.block.owner.operation
    while launch.name != "gpu.launch":
        if launch.parent is None:  # Pallas lowers a branch once more, for its types alone, and throws that away
            return llvm.inline_asm(kind, [], "a size outside of a launch;", "=r")
        launch = launch.parent.operation
    size.scope.parameters.append(size)
    with ir.InsertionPoint(launch):
        entry = sizes.FIRST_SIZE + len(size.scope.parameters) - 1
        return llvm.load(kind, mgpu.utils.getelementptr(launch.block.arguments[1], [entry], llvm.PointerType.get()))


lower_scalar(sizes.size_p, lambda size: scalar(size.size, 32))
