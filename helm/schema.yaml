# The source of lockstep/values.schema.json, which write_schema.py makes.
# That script adds the models' settings, and closes every object that lists its properties.

definitions:
  name: {type: string, maxLength: 253, pattern: "^([a-z0-9]([-a-z0-9.]*[a-z0-9])?)?$"}
  texts: {type: object, additionalProperties: {type: string}}
  objects: {type: array, items: {type: object}}
  secretKey:
    required: [secret, key]
    properties: &secretKey
      secret: {$ref: "#/definitions/name"}
      key: {type: string, pattern: "^[-._a-zA-Z0-9]+$"}
  quantities:
    type: object
    properties: {nvidia.com/gpu: false} # see workers.gpusPerPod
    additionalProperties: &quantity {type: [number, string], minimum: 0, pattern: "^[0-9.]+(m|k|[KMGT]i|[MGT])?$"}
  resources:
    properties:
      requests: {$ref: "#/definitions/quantities"}
      limits: {$ref: "#/definitions/quantities"}
  quantitiesOrAuto:
    type: object
    properties:
      nvidia.com/gpu: false
      cpu: &orAuto {type: [number, string], minimum: 0, pattern: "^(auto|[0-9.]+(m|k|[KMGT]i|[MGT])?)$"}
      memory: *orAuto
    additionalProperties: *quantity

required: [image, workers, gateways, head, apiKeys]
properties:
  global: {type: object}
  version: {enum: [1, 2]}
  image:
    required: [repository]
    properties:
      repository: {type: string, pattern: '^([\w.-]+:[0-9]+/)?[\w./-]+$'}
      tag: {type: string, pattern: '^(\w[\w.-]*(@sha256:[0-9a-f]{64})?)?$'}
      pullPolicy: {enum: [Always, IfNotPresent, Never]}
      pullSecrets: {type: array, items: {$ref: "#/definitions/name"}}

  model: {type: string}
  models:
    type: array
    maxItems: 256
    items:
      allOf: [{$ref: "#/definitions/settings"}, {required: [model]}]
  settings:
    allOf: [{$ref: "#/definitions/settings"}, {not: {required: [model]}}]
  defaultModel: {type: string}

  head:
    properties: &pod
      resources: {$ref: "#/definitions/resources"}
      nodeSelector: {$ref: "#/definitions/texts"}
      tolerations: {$ref: "#/definitions/objects"}
      affinity: {type: object}
      annotations: {$ref: "#/definitions/texts"}
      podTemplate:
        properties:
          metadata:
            properties:
              labels: {$ref: "#/definitions/texts"}
              annotations: {$ref: "#/definitions/texts"}
          spec: {type: object} # the API server judges the rest
  gateways:
    required: [pods]
    properties:
      <<: *pod
      pods: {type: integer, minimum: 1, maximum: 256}
      grpc: {type: boolean}
  workers:
    required: [gpusPerPod, cpuRanksPerPod, groupsAcrossPods, idleSeconds]
    properties:
      <<: &worker
        <<: *pod
        resources:
          properties:
            requests: {$ref: "#/definitions/quantitiesOrAuto"}
            limits: {$ref: "#/definitions/quantitiesOrAuto"}
        gpusPerPod: {type: integer, minimum: 0, maximum: 16}
        cpuRanksPerPod: {type: integer, minimum: 1, maximum: 16}
        groupsAcrossPods: {type: boolean}
        runtimeClassName: {$ref: "#/definitions/name"}
      idleSeconds: {type: integer, minimum: 0, maximum: 86400}
  workerPools:
    type: object
    maxProperties: 32
    propertyNames: {pattern: "^[a-z]([-a-z0-9]{0,22}[a-z0-9])?$", not: {enum: [head, headgroup, gateways, workers]}}
    additionalProperties:
      properties:
        <<: *worker
        nccl: {$ref: "#/properties/nccl"}

  redis:
    properties:
      address: {type: string, pattern: '^(\S+:[0-9]+)?$'}
      username: {type: string}
      password: {$ref: "#/definitions/secretKey"}
  apiKeys:
    required: [secret, key]
    properties:
      <<: *secretKey
      enabled: {type: boolean}
  apiKeysFile: {$ref: "#/definitions/secretKey"}
  allowedOrigins: {type: array, maxItems: 256, items: {type: string, pattern: '^(\*|[\w+.-]+://[^/ ]+/?)$'}}
  responseLifetime: {type: integer, minimum: 0, maximum: 2592000}
  allowedHosts: {type: array, maxItems: 256, items: {type: string, pattern: '^[\w.-]{1,253}$'}}
  logLevel: {enum: [debug, info, warning, error]}
  logFormat: {enum: [text, json]}
  otlpTracesEndpoint: {type: string, pattern: '^(grpc://[\w.:\[\]-]+/?|https?://[\w.:\[\]-]+(/[!-~]*)?)?$'}
  hubToken: {$ref: "#/definitions/secretKey"}
  weights:
    properties:
      claim: {$ref: "#/definitions/name"}
      readOnly: {type: boolean}
  sharedMemory: # at least 512Mi, of which Ray's object store takes half
    type: string
    pattern: "^(auto|[1-9][0-9]*Gi|(51[2-9]|5[2-9][0-9]|[6-9][0-9]{2}|[1-9][0-9]{3,})Mi)$"
  nccl:
    properties:
      interface: {type: string}
      debug: {enum: [VERSION, WARN, INFO, TRACE]}
      rdma:
        properties:
          resource: {type: string, pattern: '^([\w.-]+/[\w.-]+)?$'}
          perPod: {type: integer, minimum: 1, maximum: 1024}
          adapters: {type: string}
          gidIndex: {type: [integer, "null"], minimum: 0, maximum: 255}

  upgradeStrategy: {enum: [NewCluster, Replace]}
  service:
    properties:
      type: {enum: [ClusterIP, NodePort, LoadBalancer]}
      port: {type: integer, minimum: 1, maximum: 65535}
      loadBalancerSourceRanges: {type: array, maxItems: 256, items: {type: string, pattern: "^[0-9a-fA-F.:]+/[0-9]{1,3}$"}}
      annotations: {$ref: "#/definitions/texts"}
  ingress:
    properties:
      host: {type: string, pattern: '^((\*\.)?[a-z0-9][-a-z0-9.]*)?$'}
      className: {$ref: "#/definitions/name"}
      tlsSecret: {$ref: "#/definitions/name"}
      annotations: {$ref: "#/definitions/texts"}
  serviceMonitor:
    properties:
      enabled: {type: boolean}
      interval: {type: string, pattern: "^[0-9]+[smh]$"}
      labels: {$ref: "#/definitions/texts"}
      apiKey: {$ref: "#/definitions/secretKey"}
  networkPolicy:
    properties:
      enabled: {type: boolean}
      clients: {$ref: "#/definitions/objects"}
      operator: {type: array, minItems: 1, items: {type: object}} # none would let in all
  disruptionBudget:
    properties:
      enabled: {type: boolean}

  env:
    type: object
    propertyNames: {pattern: '^[A-Za-z_]\w*$'}
    additionalProperties: {type: [string, number, boolean]}
  volumes: {$ref: "#/definitions/objects"}
  volumeMounts: {$ref: "#/definitions/objects"}
  serviceAccountName: {$ref: "#/definitions/name"}
  podSecurityContext: {type: object}

# Values that would have no effect are refused. The script turns these into `if` and `then`.
rules:
  - when: {workers.gpusPerPod: {minimum: 1}}
    then: {workers.cpuRanksPerPod: {const: 1}}
  - when: {gateways.grpc: {const: true}}
    then: {service.port: {not: {const: 8001}}}
  - when: {redis.address: {const: ""}}
    then: {redis.username: {const: ""}, redis.password.secret: {const: ""}}
  - when: {ingress.host: {const: ""}}
    then: {ingress.className: {const: ""}, ingress.tlsSecret: {const: ""}}
  - when: {weights.claim: {const: ""}}
    then: {weights.readOnly: {const: false}}
