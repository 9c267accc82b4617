"""`lockstep bench-gpu`."""
