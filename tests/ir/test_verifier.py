import pytest

from cinn_ray.dtypes import DType
from cinn_ray.ir.expr import Buffer, Scope, apply, const, load, var
from cinn_ray.ir.index import less
from cinn_ray.ir.manager import run_passes, statement_pass
from cinn_ray.ir.printer import format_kernel
from cinn_ray.ir.stmt import (
    Accumulate,
    Accumulator,
    Assign,
    Barrier,
    For,
    If,
    Kernel,
    Let,
    LoopKind,
    Reduce,
    Stage,
    Store,
)
from cinn_ray.ir.verifier import InvalidIRError, verify

N, ROW, LANE, TOTAL = var("n"), var("row"), var("lane"), var("total", DType.F32)
ZERO, ONE = const(0), const(1.0, DType.F32)
SOURCE, RESULT = Buffer("x", DType.F32, N, Scope.INPUT), Buffer("y", DType.F32, N, Scope.OUTPUT)
TILE = Buffer("tile", DType.F32, const(32), Scope.SHARED)
SUM = Accumulator("sum", (TOTAL,))


def kernel(*body, kind=LoopKind.BLOCK):
    return Kernel((N,), (SOURCE, RESULT), (), (Stage(For(ROW, ZERO, N, body, kind), (TILE,)),), lanes=1)


def threads(*body):
    return For(LANE, ZERO, const(32), body, LoopKind.THREAD)


ON_A_GPU = kernel(
    threads(Store(TILE, LANE, load(SOURCE, ROW))),
    Barrier(),
    Reduce((SUM,), (threads(Accumulate(SUM, (load(TILE, LANE),))),)),
    Store(RESULT, ROW, TOTAL),
)


def test_a_gpu_kernel_is_well_formed_and_prints():
    verify("lowering", ON_A_GPU)
    assert format_kernel(ON_A_GPU).splitlines()[3:] == [
        "  shared tile: float32[32]",
        "  block row in 0..n:",
        "    thread lane in 0..32:",
        "      tile[lane] = x[row]",
        "    barrier",
        "    reduce sum(total):",
        "      thread lane in 0..32:",
        "        total <- tile[lane]",
        "    y[row] = total",
    ]


@pytest.mark.parametrize(
    ("broken", "fault"),
    [
        (kernel(Store(RESULT, LANE, ONE)), "lane is read where it is not bound"),
        (kernel(Store(SOURCE, ROW, ONE)), "x cannot be written"),
        (kernel(Store(RESULT, ROW, ZERO)), "y is given another type"),
        (kernel(Store(RESULT, ROW, apply("add", ZERO, ONE))), "add mixes types"),
        (kernel(Let(ROW, ZERO)), "row is bound twice"),
        (kernel(Let(var("i8"), ZERO)), "i8 is the name of a type"),
        (kernel(Let(TOTAL, ONE), Assign(TOTAL, ONE)), "total cannot take this value"),
        (kernel(Accumulate(SUM, (ONE,))), "outside its reduction"),
        (kernel(Reduce((SUM,), (Store(RESULT, ROW, TOTAL),))), "total is read where it is not bound"),
        (kernel(threads(If(less(LANE, 7), (Barrier(),)))), "not reached by all threads"),
        (kernel(threads(), kind=LoopKind.PARALLEL), "lane is in no GPU block"),
        (kernel(For(LANE, ZERO, N, (), LoopKind.PARALLEL)), "not outermost"),
        (kernel(For(LANE, ZERO, N, (For(var("k"), ZERO, LANE, ()),), LoopKind.VECTOR)), "vary by lane"),
    ],
)
def test_broken_ir_is_named(broken, fault):
    with pytest.raises(InvalidIRError, match=fault):
        verify("lowering", broken)


def test_the_pass_that_breaks_the_ir_gets_the_blame():
    @statement_pass
    def harmless(stmt):
        return (stmt,)

    @statement_pass
    def drop_reductions(stmt):
        return () if isinstance(stmt, Reduce) else (stmt,)

    assert harmless(ON_A_GPU) is ON_A_GPU
    with pytest.raises(InvalidIRError, match="After drop_reductions"):
        run_passes(ON_A_GPU, [harmless, drop_reductions], [verify])
