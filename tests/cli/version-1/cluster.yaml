cluster_name: lockstep
provider:
  type: local
  head_ip: ours
  worker_ips:
  - ours
setup_commands:
- test -x ~/.lockstep/env/bin/pip || python3 -m venv ~/.lockstep/env
- printf 'export %s\n' RAY_USAGE_STATS_ENABLED=0 RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD=0 RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP=0 RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH=lockstep.deployments.slow_readers.middleware RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S=60 RAY_worker_niceness=0 RAY_gcs_rpc_server_reconnect_timeout_s=15 'LOCKSTEP_DRAIN_FILE=~/.lockstep/draining' 'PATH=~/.lockstep/env/bin:"$PATH"' > ~/.lockstep/profile
- grep -qsxF '. ~/.lockstep/profile' ~/.bashrc || printf '\n%s\n' '. ~/.lockstep/profile' >> ~/.bashrc
- ~/.lockstep/env/bin/pip uninstall -q -y lockstep-serve
- ~/.lockstep/env/bin/pip install -q ray==2.61.0 torch==2.13.0 git+https://git.example/lockstep@main
auth:
  ssh_user: ours
  ssh_private_key: ~/.ssh/id_ed25519
auth_mode: token
file_mounts: {}
head_setup_commands:
- |-
  printf %s 'port: 9000
  models:
  - model: org/plain
    replicas: 2
  - model: org/asked
    generation_config: auto
    max_replicas: 3
  - model: org/overridden
    override_generation_config:
      top_k: 5
  ' > ~/.lockstep/serving.yaml
head_start_ray_commands:
- ray stop
- rm -f /tmp/ray/cluster-lockstep.state
- export RAY_enable_autoscaler_v2=0; ulimit -n $(ulimit -Hn); ray start --object-store-memory=268435456 --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml --node-ip-address=ours
- export RAY_enable_autoscaler_v2=0; lockstep bring-up --config ~/.lockstep/serving.yaml --nodes 2 --timeout 1800
worker_start_ray_commands:
- ray stop
- ulimit -n $(ulimit -Hn); ray start --object-store-memory=268435456 --address=$RAY_HEAD_IP:6379 --node-ip-address=$(echo $SSH_CONNECTION | cut -d' ' -f3) --include-log-monitor=false
