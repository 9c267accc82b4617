# One GPU in all, so an upgrade has no room for a second cluster.
version: 2
model: Qwen/Qwen2.5-7B-Instruct
workers:
  gpusPerPod: 1
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
upgradeStrategy: Replace
