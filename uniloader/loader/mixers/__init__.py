"""Ways to share the steps among tasks; each registers itself in `MIXERS`.

Beside `weights`, a mixer may have `tasks`, all those that it ever gives a step, so that no other is built.
"""
