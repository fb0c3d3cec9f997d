"""The work on many rows as one vectorised loop, for a CPU.

XLA writes arrays of the length of the data to memory between its loops, gathers and scatters in
loops of their own, and takes logarithms one at a time. Here the part of a traced function that
works row by row is cut out (`translation`), written as arithmetic on one row (`nodes`,
`functions`), and compiled by LLVM (`assembly`, `native`) into a loop that reads a block of the data
(`packing`), computes in registers and adds into sums. `plan` decides where that pays, and calls it.
"""
