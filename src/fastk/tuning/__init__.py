"""The workload-size tuner and the command line."""
