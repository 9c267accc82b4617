# A large model on pods of eight GPUs: one copy, and up to four under load.
# First make the Secret `lockstep`, with `keys` and `token`, and the ReadWriteMany claim `weights`.
model: meta-llama/Llama-3.3-70B-Instruct
settings:
  tensor_parallel_size: 8
  max_replicas: 4
workers:
  gpusPerPod: 8
  resources:
    requests: {cpu: 32, memory: 256Gi}
    limits: {cpu: 32, memory: 256Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
apiKeys: {secret: lockstep}
hubToken: {secret: lockstep}
weights: {claim: weights}
sharedMemory: 16Gi
