"""What every part shares: argument checks, numerics, pytrees and sharding. None of it is public."""
