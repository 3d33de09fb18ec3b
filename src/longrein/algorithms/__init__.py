"""One file an algorithm: steps in, weights out."""
