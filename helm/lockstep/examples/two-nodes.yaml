# A 70B model over two nodes of four GPUs, joined by RDMA, with no download at start-up.
# First make the Secret `lockstep`, with `keys` and `token`, and the ReadWriteMany claim `weights`,
# and run jobs/fill-cache.yaml.
version: 2
model: meta-llama/Llama-3.3-70B-Instruct
settings:
  tensor_parallel_size: 8 # without RDMA, use 4, with pipeline_parallel_size: 2
workers:
  gpusPerPod: 4
  groupsAcrossPods: true
  resources:
    requests: {cpu: 16, memory: 128Gi}
    limits: {cpu: 16, memory: 128Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  podTemplate:
    spec:
      affinity:
        podAffinity: # RDMA does not cross zones
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: topology.kubernetes.io/zone
              labelSelector:
                matchLabels: {app.kubernetes.io/part-of: lockstep, app.kubernetes.io/component: workers}
nccl:
  interface: eth0
  rdma: {resource: rdma/hca, adapters: mlx5}
apiKeys: {secret: lockstep}
weights: {claim: weights, readOnly: true}
env: {HF_HUB_OFFLINE: 1}
sharedMemory: 8Gi
upgradeStrategy: Replace
