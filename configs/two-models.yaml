# Two small models on one machine's CPU. Calls that name no model reach the first.
version: 2
models:
  - model: HuggingFaceTB/SmolLM2-135M-Instruct
    served_model_name: small
    replicas: 2 # streams move to one while the other is rebuilt

  - model: HuggingFaceTB/SmolLM2-360M-Instruct
    served_model_name: large
    max_model_len: 4096
    min_replicas: 0 # gives its memory back when idle
    max_replicas: 1
