# A small model on single L4s, and a large one pinned to pods of four H100s.
version: 2
models:
  - {model: Qwen/Qwen3-4B, max_replicas: 4}
  - {model: Qwen/Qwen3-32B, tensor_parallel_size: 2, replicas: 2, worker_pool: h100}
workers:
  gpusPerPod: 1
  nodeSelector: {nvidia.com/gpu.product: NVIDIA-L4}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
workerPools:
  h100:
    gpusPerPod: 4
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
