"""Going through a block's operations, and letting each one's rule write its code."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from purejaxppo.kernels.compiler.analysis.plan import Plan
from purejaxppo.kernels.compiler.cpu.arrays import Array, Lazy, Strided, row_major
from purejaxppo.kernels.compiler.cpu.code import Cell
from purejaxppo.kernels.compiler.cpu.tile import Sum, Tile
from purejaxppo.kernels.compiler.cpu.values import BOOL, where
from purejaxppo.kernels.compiler.program import Block, DeclinedError, Operation, Variable
from purejaxppo.kernels.compiler.rules import RULES, products, reductions, sparsity, sums
from purejaxppo.kernels.compiler.rules.elementwise import ELEMENTWISE


class Interpreter:
    def __init__(self, tile: Tile, plan: Plan) -> None:
        block, prologue, summed = plan.kernel, plan.prologue, plan.sums
        self.arrays: dict[Variable, Array] = {}
        self.sums: dict[Variable, Sum] = {}
        self._tile, self._summed = tile, summed
        self._uses = Counter[Variable]()
        self._count_uses(block)
        for operation in block.operations[:prologue]:  # every tile reads these
            self._uses.update(operation.outputs)

    def run(self, block: Block, inputs: Sequence[Array] = ()) -> list[Array]:
        """Returns the block's outputs, without its sums."""
        self.arrays.update(zip(block.inputs, inputs, strict=True))
        self.write(block.operations)
        return self.outputs(block)

    def outputs(self, block: Block) -> list[Array]:
        return [self._read(x) for x in block.outputs if x not in self._summed]

    def write(self, operations: Sequence[Operation]) -> None:
        for operation in operations:
            operands = [self._read(x) for x in operation.inputs]
            if operation.bodies:
                control_flow = {"scan": self._scan, "while": self._while, "cond": self._cond}
                results = control_flow[operation.name](operation, operands)
            elif operation.outputs[0] in self._summed:
                self.sums[operation.outputs[0]] = self._sum(operation, operands)
                continue
            else:
                results = self._apply(operation, operands)
            outputs = [x for x in operation.outputs if x not in self._summed]
            for variable, array in zip(outputs, results, strict=True):
                self._define(variable, array, operation)

    def _apply(self, operation: Operation, operands: list[Array]) -> list[Array]:
        tile, name, out = self._tile, operation.name, operation.outputs[0]
        shape = out.shape_of_a_row(tile.rows)
        if 0 in shape:
            return [tile.filled(shape, tile.constant(0, x.dtype)) for x in operation.outputs]
        if name not in ELEMENTWISE:
            result = RULES[name](tile, out, *operands, **operation.params)
            is_product = isinstance(result, products.Product)
            return [products.evaluate(tile, result) if is_product else result]
        function = partial(RULES[name], **operation.params)
        if name == "bitcast_convert_type" and operands[0].shape != shape:
            raise DeclinedError("a bitcast between widths has no rule")
        if len(operation.outputs) == 1:
            return [tile.map(function, operands, shape, out.dtype)]
        return [
            tile.map(lambda *xs, i=i: function(*xs)[i], operands, shape, x.dtype)
            for i, x in enumerate(operation.outputs)
        ]

    def _sum(self, operation: Operation, operands: list[Array]) -> Sum:
        result = RULES[operation.name](
            self._tile, operation.outputs[0], *operands, **operation.params
        )
        if isinstance(result, products.Product):
            return sums.product_of_rows(self._tile, result)
        return sums.sum_of_rows(self._tile, result)

    def _define(self, variable: Variable, array: Array, operation: Operation) -> None:
        tile = self._tile
        assert (array.shape, array.dtype) == (variable.shape_of_a_row(tile.rows), variable.dtype)
        may_be_sparse = sparsity.may_give_zeros(operation, array)
        if self._uses[variable] > 1 or may_be_sparse:
            array = tile.computed(array)
            array.is_private = False
            if may_be_sparse and not array.in_registers:
                tile.maybe_sparse.add(array.storage)
        self.arrays[variable] = array

    def _read(self, variable: Variable) -> Array:
        if variable in self.arrays:
            return self.arrays[variable]
        assert variable.constant is not None
        numbers = [self._tile.constant(x, variable.dtype) for x in variable.constant.flat]
        return Strided(variable.shape, variable.dtype, numbers, row_major(variable.shape))

    def _count_uses(self, block: Block) -> None:
        """A loop may read a variable from outside many times, so that counts as two uses."""
        own = set(block.inputs)
        read = list(block.outputs)
        for operation in block.operations:
            own.update(operation.outputs)
            read += operation.inputs
            for body in operation.bodies:
                self._count_uses(body)
        for variable in read:
            self._uses[variable] += 1 if variable in own else 2

    def _scan(self, operation: Operation, operands: list[Array]) -> list[Array]:
        tile, [body], params = self._tile, operation.bodies, operation.params
        carried, length = params["carried"], params["length"]
        carry = [tile.duplicate(x) for x in operands[:carried]]
        xs = [tile.in_memory(x) for x in operands[carried:]]
        stacked = [x for x in operation.outputs[carried:] if x not in self._summed]
        ys = [tile.empty(x.shape_of_a_row(tile.rows), x.dtype) for x in stacked]
        if length == 0:
            raise DeclinedError("scan has no steps")
        for count in tile.code.loop(length):
            step = length - 1 - count if params["reverse"] else count
            results = self.run(body, [*carry, *(x.at(step) for x in xs)])
            for result, y in zip(results[carried:], ys, strict=True):
                tile.copy(result, y.at(step))
            self._update(carry, results[:carried])
        return [*carry, *ys]

    def _while(self, operation: Operation, operands: list[Array]) -> list[Array]:
        """It goes on while any row does, and the others keep what they have."""
        tile, (body, test) = self._tile, operation.bodies
        carry = [tile.duplicate(x) for x in operands]
        any_goes_on = Cell(tile.code.constant(True, BOOL, 0))
        with tile.code.repeat(any_goes_on.get):
            goes_on = tile.computed(self.run(test, carry)[0])
            any_goes_on.set(reductions.any_element(tile, goes_on))
            with tile.code.when(any_goes_on.get()):
                results = self.run(body, carry)
                for i, old in enumerate(carry):
                    if goes_on.shape and results[i] is not old:
                        choices = [goes_on, results[i], old]
                        results[i] = tile.map(where, choices, old.shape, old.dtype)
                self._update(carry, results)
        return list(carry)

    def _cond(self, operation: Operation, operands: list[Array]) -> list[Array]:
        """All rows take one branch: `vmap` has already made selections of any other kind."""
        tile, last = self._tile, len(operation.bodies) - 1
        chosen = operands[0].read(()).lane(0)
        results = [tile.empty(x.shape_of_a_row(tile.rows), x.dtype) for x in operation.outputs]
        for i, body in enumerate(operation.bodies):
            is_chosen = chosen.equals(i) if i < last else chosen.to(np.uint32) >= last
            with tile.code.when(is_chosen):
                for array, result in zip(self.run(body), results, strict=True):
                    tile.copy(array, result)
        return list(results)

    def _update(self, carry: list[Strided], results: list[Array]) -> None:
        """A result that still reads the old carry is copied before any of that is overwritten."""
        old = {x.storage for x in carry}
        changed = [pair for pair in zip(results, carry, strict=True) if pair[0] is not pair[1]]
        safe = [self._tile.duplicate(x) if _reads(x, old) else x for x, _ in changed]
        for result, (_, target) in zip(safe, changed, strict=True):
            self._tile.copy(result, target)


def _reads(x: Array, buffers: set[Any]) -> bool:
    if isinstance(x, Lazy):
        return any(_reads(operand, buffers) for operand in x.operands)
    return not x.in_registers and x.storage in buffers
