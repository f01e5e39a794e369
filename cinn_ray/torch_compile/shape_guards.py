"""The guards that tracing adds to Dynamo's ShapeEnv. A stored trace is right only where they hold."""

from typing import Any

import sympy

from cinn_ray.formats.trace import Guards
from cinn_ray.torch_compile.plain_data import NotStorable, decode_expression, encode_expression, symbols_of


class Assumptions:
    """What a ShapeEnv knows when Dynamo hands its graph over. Tracing relies on that without adding a guard."""

    def __init__(self, environment: Any) -> None:
        self._environment, self._guard_count = environment, len(environment.guards)
        self._symbols, self._ranges = symbols_of(environment), dict(environment.var_to_range)

    def describe(self) -> Any:
        """Return the assumptions as JSON for a key. It omits the example's sizes, so a trace serves other sizes too."""
        self._require_backed_symbols()
        replacements = self._environment.replacements
        return {
            "guards": [encode_expression(guard.expr) for guard in self._environment.guards],
            "ranges": sorted(_encode_range(*each) for each in self._ranges.items()),
            "signs": {name: [it.is_positive, it.is_nonnegative, it.is_integer] for name, it in self._symbols.items()},
            "replacements": {symbol.name: encode_expression(term) for symbol, term in replacements.items()},
        }

    def added(self) -> Guards:
        """Return the guards and the narrower ranges that tracing has added to the assumptions."""
        self._require_backed_symbols()
        conditions = [guard.expr for guard in self._environment.guards[self._guard_count :]]
        ranges = self._environment.var_to_range.items()
        return Guards(
            conditions=list(map(encode_expression, dict.fromkeys(conditions))),
            ranges=[_encode_range(symbol, bounds) for symbol, bounds in ranges if bounds != self._ranges[symbol]],
        )

    def allow(self, guards: Guards) -> bool:
        """Return whether the example inputs pass these guards. Asking adds none."""
        values = self._environment.backed_var_to_val
        # This stops at the first that fails, since a later one may divide by what that has shown not to be 0.
        return all(condition.xreplace(values) is sympy.true for condition in self._conditions(guards))

    def install(self, guards: Guards) -> None:
        """Have Dynamo check these guards on each call."""
        for condition in self._conditions(guards):
            self._environment.evaluate_expr(condition)

    def _conditions(self, guards: Guards) -> list[Any]:
        conditions = [decode_expression(each, self._symbols) for each in guards["conditions"]]
        for name, *ends in guards["ranges"]:
            symbol, (lower, upper) = self._symbols[name], (decode_expression(end, self._symbols) for end in ends)
            known = self._ranges[symbol]
            if lower != known.lower:
                conditions.append(symbol >= lower)
            if upper != known.upper:
                conditions.append(symbol <= upper)
        return conditions

    def _require_backed_symbols(self) -> None:
        environment = self._environment
        if environment.deferred_runtime_asserts or environment.var_to_range.keys() != set(self._symbols.values()):
            raise NotStorable("a size that data decide")
        if environment.specializations:
            raise NotStorable("mark_dynamic's specialize_on")


def _encode_range(symbol: Any, bounds: Any) -> tuple[str, Any, Any]:
    return symbol.name, encode_expression(bounds.lower), encode_expression(bounds.upper)
