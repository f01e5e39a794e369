"""The CPU back end for groups with a matrix product: their default schedules, and the changes worth trying."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cinn_ray.backends.cpu.backend import CpuBackend
from cinn_ray.backends.cpu.codegen import lanes_for
from cinn_ray.backends.cpu.compiler import compile_kernel, kernel_source
from cinn_ray.backends.cpu.dialect import print_kernel
from cinn_ray.backends.cpu.microkernels import fits_registers, multiply_source
from cinn_ray.backends.cpu.target import CpuTarget
from cinn_ray.fusion.info import FusionInfo
from cinn_ray.ir.manager import Observer
from cinn_ray.lowering.product_schedule import ProductSchedule
from cinn_ray.lowering.products import lower_products
from cinn_ray.passes.pipeline import On, optimize
from cinn_ray.records import Point
from cinn_ray.symbolic.dims import evaluate_dims

_ALIASED = 256  # Rows that are a multiple of this many terms apart crowd into few sets of the first cache.
_TILES = ((8, 3), (6, 3), (6, 1), (5, 1), (3, 1))  # Rows and panels, best first.


@dataclass(frozen=True)
class ProductWork:
    """A group's first product at one shape."""

    batch: int
    rows: int
    columns: int
    depth: int

    @property
    def elements(self) -> int:
        return self.batch * self.rows * self.columns * self.depth


class ProductBackend:
    """Blocks adapt to the shape at run time, so all buckets start from one schedule and share its binary."""

    trivial_source = CpuBackend.trivial_source

    def __init__(self, target: CpuTarget, info: FusionInfo) -> None:
        self._target, products = target, info.body.products
        self._is_double = len(products) > 1
        self._tiles = [tile for tile in _TILES if fits_registers(*tile, target)]
        rows, panels = self._tiles[0]
        self.generic = ProductSchedule(rows, panels, block_rows=16 * rows, depth=384 if panels == 1 else 512)
        if self._is_double:
            self.generic = replace(self.generic, block_rows=48, tasks=8)
        elif not products[0].attrs:  # Each block packs its own part of the right operand.
            self.generic = replace(self.generic, block_rows=264, block_columns=128, depth=256)

    def schedule(self, stored: Mapping[str, Any]) -> ProductSchedule:
        return ProductSchedule(**stored)

    def generate(
        self,
        info: FusionInfo,
        schedule: ProductSchedule,
        disabled: Collection[str] = (),
        observers: Sequence[Observer] = (),
    ) -> str:
        lanes = lanes_for(info, self._target)
        kernel = optimize(lower_products(info, schedule, lanes), On.CPU, disabled, observers)
        multiply = multiply_source(schedule.tile_rows, schedule.tile_panels, self._target)
        return kernel_source(f"{multiply}\n{print_kernel(kernel)}", lanes)

    def compile(self, source: str, may_spill: bool) -> bytes:
        return compile_kernel(source, self._target)

    def measure(self, info: FusionInfo, point: Point) -> ProductWork:
        return ProductWork(*evaluate_dims(info.body.extents, dict(zip(info.body.symbols, point, strict=True))))

    def defaults(self, work: ProductWork) -> Iterator[ProductSchedule]:
        yield self.generic

    def baselines(self, work: ProductWork) -> list[ProductSchedule]:
        return []

    def suits(self, schedule: ProductSchedule, work: ProductWork) -> bool:
        usual = self.generic
        cuts_rows_otherwise = work.rows > min(schedule.block_rows, usual.block_rows)
        return (
            (schedule.tile_rows, schedule.tile_panels) in self._tiles
            and (schedule.threads or work.elements <= 1 << 21)
            and (schedule.block_rows == usual.block_rows or cuts_rows_otherwise)
            and (not schedule.copy_left or work.rows > 4 * schedule.tile_rows)
        )

    def neighbours(self, schedule: ProductSchedule, work: ProductWork) -> Iterator[ProductSchedule]:
        """Only those of the default. Speed changes little around it, and the search itself joins changes that help."""
        usual, is_double = self.generic, self._is_double
        depth = work.columns if is_double else work.depth
        steps: list[tuple[bool, dict[str, Any]]] = [
            (True, {"threads": False}),
            (True, {"block_rows": 2 * usual.block_rows}),
            (not is_double, {"block_rows": usual.block_rows // 2}),
            (depth > usual.depth, {"depth": 2 * usual.depth}),
            (is_double, {"unroll": 4}),
            (is_double, {"rows": 2 if work.columns > 256 else 16}),
            (not is_double and work.columns > usual.block_columns, {"block_columns": usual.block_columns // 2}),
            (not is_double and work.depth % _ALIASED == 0, {"copy_left": True}),
            *((not is_double, {"tile_rows": rows, "tile_panels": panels}) for rows, panels in self._tiles[1:2]),
        ]
        found = (replace(usual, **changes) for applies, changes in steps if applies)
        return (each for each in found if each != schedule and self.suits(each, work))
