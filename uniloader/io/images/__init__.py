"""From what a record holds to upright RGB pixels, and the kernel that resizes them."""
