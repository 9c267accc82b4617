# For `lockstep launch-config`: machines of your own, reached over SSH.
# Each needs rsync, Python 3.11 or later with venv, and a C++ compiler. The head copies your key, to
# reach the workers. Starting or stopping this cluster stops any other Ray of this user's on them.
cluster_name: lockstep

provider:
  type: local
  head_ip: CHANGE-ME # as the workers reach it; add external_head_ip if you reach it by another
  worker_ips: [CHANGE-ME]

auth:
  ssh_user: CHANGE-ME
  ssh_private_key: ~/.ssh/id_ed25519

# A folder that every node has mounted, for one cache of weights, and NCCL's network:
# weights: {path: /mnt/models}
# nccl: {interface: eth0, rdma: {adapters: mlx5}}

# For a gated model:
# file_mounts: {~/.cache/huggingface/token: ~/.cache/huggingface/token}

setup_commands: [] # these run on every machine before Lockstep is installed
