"""The commands that change a model, each as jobs for `runner.run_pipeline`."""
