version: 1
port: 9000
models:
  - model: org/plain
    replicas: 2
  - model: org/asked
    generation_config: auto
    max_replicas: 3
  - model: org/overridden
    override_generation_config: {top_k: 5}
