"""A float32 product that puts a processor's adders to work beside its multipliers (Winograd 1968).

    x0 * w0 + x1 * w1 = (x0 + w1) * (x1 + w0) - x0 * x1 - w0 * w1

The last two terms, the *excess*, belong to a row of `x` and to a column of `w`, so they cost little. Terms from the
first two thirds of a slab are paired in this way, and the last third is summed as usual. Three terms then take two
multiply-adds and two additions, and AMD's Zen 5 runs the additions in pipes of their own.

The sums would lose the smaller operand's digits, so each row and each column of a slab is first divided by its norm.
The rounding error is then relative to the product of those norms, and not to each term. So small integers do not
multiply exactly, and an infinity or a row that sums to one gives NaN. Rows never affect each other, nor do columns, and
one of zeros gives zeros.
"""
