# docs/helm.md explains these. Only image.repository and a model are required.

image:
  repository: ""
  tag: "" # default: the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: [] # names

# One model: a hub name, or a folder under /models. For several, list them in `models` instead.
model: ""
# Entries as in a serving config: {model: ..., tensor_parallel_size: 2, replicas: 3}
models: []
# Settings that every model takes unless its own entry says otherwise.
settings:
  tensor_parallel_size: 1
  drain_timeout: 300 # also how long a pod keeps working once it is told to stop
defaultModel: ""

# The pods that hold ranks. Their number follows from the models' sizes and replicas.
workers:
  gpusPerPod: 0 # with none, the models run on CPUs
  cpuRanksPerPod: 1 # the ranks on a pod divide its cores
  groupsAcrossPods: false # let a tensor-parallel group be larger than a pod
  idleSeconds: 60 # when autoscaling, how long an empty pod stays
  runtimeClassName: ""
  resources:
    requests: {cpu: 2, memory: 8Gi}
    limits: {cpu: 2, memory: 8Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  annotations: {}

# The pods that hold clients' connections, one gateway in each.
gateways:
  pods: 2
  grpc: false # also speak Triton's gRPC protocol, on port 8001
  resources:
    requests: {cpu: 1, memory: 3Gi}
    limits: {memory: 3Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  annotations: {}

# Ray's head, which holds neither ranks nor gateways.
head:
  resources:
    requests: {cpu: 1, memory: 4Gi}
    limits: {memory: 4Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  annotations: {}

# With an address, the cluster outlives its head.
redis:
  address: "" # HOST:PORT
  username: ""
  password: {secret: "", key: password}

# Keys of Secrets that you have made.
apiKeys: {secret: "", key: keys} # one key, or several with commas between them
hubToken: {secret: "", key: token}

# A PersistentVolumeClaim, at /models in every pod. Unless it is read-only, it caches downloads.
weights:
  claim: ""
  readOnly: false

sharedMemory: 1Gi # /dev/shm, in every pod. What is used of it counts against the pod's memory

nccl:
  interface: "" # NCCL_SOCKET_IFNAME
  debug: WARN
  rdma:
    resource: "" # the device plugin's name for an adapter, such as rdma/hca
    perPod: 1
    adapters: "" # NCCL_IB_HCA
    gidIndex: null # NCCL_IB_GID_INDEX, for RoCE

# NewCluster needs room for two clusters at once. Replace needs room for one, and has an outage.
upgradeStrategy: NewCluster

service:
  type: ClusterIP
  port: 8000
  annotations: {}

ingress:
  host: ""
  className: ""
  tlsSecret: ""
  annotations:
    nginx.ingress.kubernetes.io/proxy-body-size: 8m
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
  apiKey: {secret: "", key: key} # default: apiKeys, which must then hold just one

networkPolicy:
  enabled: true
  clients: [] # the peers that may call the API; default: all
  operator: # the peers that may call Ray's dashboard
    - namespaceSelector: {}
      podSelector:
        matchLabels: {app.kubernetes.io/component: kuberay-operator}

disruptionBudget:
  enabled: false

# For every pod.
env: {}
volumes: []
volumeMounts: []
serviceAccountName: ""
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
