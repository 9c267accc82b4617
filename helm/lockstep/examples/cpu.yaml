# Two copies of a small model, each split between two CPU ranks in one pod.
version: 2
model: HuggingFaceTB/SmolLM2-135M-Instruct
settings:
  tensor_parallel_size: 2
  replicas: 2
workers:
  cpuRanksPerPod: 2
  resources:
    requests: {cpu: 4, memory: 8Gi}
    limits: {cpu: 4, memory: 8Gi}
