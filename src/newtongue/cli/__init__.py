"""The `newtongue` command. Each command's module has `register_*`, which adds its arguments, and `run_*`, its handler.

Modules that load PyTorch, NumPy or rich are imported inside functions, so that `--help` starts quickly.
"""
