"""A product in tiles, with a DAC on the operands and an ADC on each tile's sum of exact products."""
