"""The stages of `lockstep doctor --gpu`."""
