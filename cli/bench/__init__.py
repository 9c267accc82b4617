"""`lockstep bench`: fixed workloads against Lockstep, its peers and any OpenAI server."""
