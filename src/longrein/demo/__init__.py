"""A small simulator to try Longrein on."""
