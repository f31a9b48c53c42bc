"""Internal. Readings of /proc, py-spy, cgroups, GPUs and the watchdogs, made into the model."""
