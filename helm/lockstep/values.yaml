# docs/helm.md explains these. Only image.repository and a model are required.

version: 1 # of the settings, as in a serving config. From 2, checkpoints give the sampling defaults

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
  # auto: 3 cores and 12Gi for each GPU; on CPUs, a core and 4Gi for each rank, and for at least two
  resources:
    requests: {cpu: auto, memory: auto}
    limits: {cpu: auto, memory: auto}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  annotations: {}
  podTemplate: {} # a patch to the pod, whose container is named ray

# More kinds of worker, by name, for models that set worker_pool. Each is `workers`, but for the keys
# that it gives, which may include nccl: {h100: {gpusPerPod: 8, nodeSelector: {...}}}
workerPools: {}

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
  podTemplate: {}

# Ray's head, which holds neither ranks nor gateways.
head:
  resources:
    requests: {cpu: 1, memory: 4Gi}
    limits: {memory: 4Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  annotations: {}
  podTemplate: {}

# With an address, the cluster outlives its head.
redis:
  address: "" # HOST:PORT
  username: ""
  password: {secret: "", key: password}

apiKeys:
  enabled: true # false lets in anyone who can reach the API
  secret: "" # a Secret of yours. Without one, the chart generates a key and keeps it
  key: keys # its entry, which holds one key, or several with commas between them
apiKeysFile: {secret: "", key: keys.yaml} # named keys, with models and rates, in a Secret of yours
allowedHosts: [] # with no key, the only host names that callers may use; default: any
allowedOrigins: [] # the sites whose pages may call the server
# responseLifetime: 3600 # seconds for which /v1/responses keeps a response; 0 keeps none

logLevel: info
logFormat: text # or json
otlpTracesEndpoint: "" # such as grpc://HOST:4317

hubToken: {secret: "", key: token} # an entry in a Secret of yours

# A PersistentVolumeClaim, at /models in every pod. Its folder huggingface is the hub's cache.
weights:
  claim: ""
  readOnly: false

# /dev/shm, in every pod. What is used of it counts against the pod's memory.
sharedMemory: auto # 1Gi for each GPU, and at least 1Gi

nccl:
  interface: "" # NCCL_SOCKET_IFNAME
  debug: WARN
  rdma: # the nodes' container runtime needs LimitMEMLOCK=infinity
    resource: "" # the device plugin's name for an adapter, such as rdma/hca
    perPod: 1
    adapters: "" # NCCL_IB_HCA
    gidIndex: null # NCCL_IB_GID_INDEX, for RoCE

# NewCluster needs room for two clusters at once. Replace needs room for one, and has an outage.
upgradeStrategy: NewCluster

service:
  type: ClusterIP
  port: 8000
  loadBalancerSourceRanges: []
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
