# One GPU in all, so an upgrade has no room for a second cluster.
model: Qwen/Qwen2.5-7B-Instruct
workers:
  gpusPerPod: 1
  resources:
    requests: {cpu: 3, memory: 12Gi}
    limits: {cpu: 3, memory: 12Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
upgradeStrategy: Replace
