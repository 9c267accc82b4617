# For a Ray cluster with 80 GB GPUs. Set $LOCKSTEP_API_KEY, then on the head node:
#   lockstep serve --config gpu-cluster.yaml --address auto --wait-for-nodes 900
version: 2
host: 0.0.0.0
gateways: 2
models:
  - model: Qwen/Qwen2.5-7B-Instruct
    device: cuda
    min_replicas: 2
    max_replicas: 8
    target_requests: 64

  - model: Qwen/Qwen2.5-72B-Instruct
    device: cuda
    tensor_parallel_size: 4
    max_model_len: 16384
    min_replicas: 0
    max_replicas: 2
    scale_down_delay: 1800
    queue_timeout: 900 # long enough for a node to start and the weights to load
