"""Products of a sparse matrix, in one of six layouts, with vectors and dense matrices."""
