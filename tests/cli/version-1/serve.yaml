http_options:
  host: 0.0.0.0
  port: 9000
logging_config:
  enable_access_log: false
applications:
- name: lockstep
  route_prefix: /
  import_path: lockstep.deployments.application:gateway
  deployments:
  - name: gateway
    num_replicas: 1
    ray_actor_options:
      num_cpus: 0
      resources:
        node:__internal_head__: 0.001
    graceful_shutdown_timeout_s: 305
    user_config:
      host: 0.0.0.0
      port: 9000
      models:
      - model: org/plain
        replicas: 2
      - model: org/asked
        generation_config: auto
        max_replicas: 3
      - model: org/overridden
        override_generation_config:
          top_k: 5
- name: lockstep-org-plain
  route_prefix: null
  import_path: lockstep.deployments.application:model
  args:
    model: org/plain
  deployments:
  - name: groups
    num_replicas: 2
- name: lockstep-org-asked
  route_prefix: null
  import_path: lockstep.deployments.application:model
  args:
    model: org/asked
    generation_config: auto
    max_replicas: 3
  deployments:
  - name: groups
- name: lockstep-org-overridden
  route_prefix: null
  import_path: lockstep.deployments.application:model
  args:
    model: org/overridden
    override_generation_config:
      top_k: 5
  deployments:
  - name: groups
    num_replicas: 1
