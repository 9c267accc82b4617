"""`lockstep doctor`: checks of the machine, and of its GPUs."""
