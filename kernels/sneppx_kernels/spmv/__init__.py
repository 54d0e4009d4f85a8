"""Products of a sparse matrix, in one of five layouts, with vectors and dense matrices."""
