"""The files that models come in, each both ways."""
