"""Play counted, seeded episodes with a frozen copy of the policies, and report on them."""
