"""Products with stored weights: INT8, INT4 or floats of any width, picked from a stack without a copy."""
