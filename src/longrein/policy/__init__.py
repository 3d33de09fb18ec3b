"""Networks, distributions, normalisers and export."""
