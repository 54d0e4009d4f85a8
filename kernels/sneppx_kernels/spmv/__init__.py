"""Products of a sparse matrix, in one of four layouts, with vectors and dense matrices."""
