"""The other engines that `lockstep bench` can start and time."""
