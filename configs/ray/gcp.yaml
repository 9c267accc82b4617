# For `lockstep launch-config`: a CPU head and GPU workers that autoscale, on Google Cloud.
cluster_name: lockstep
idle_timeout_minutes: 10

provider:
  type: gcp
  project_id: CHANGE-ME
  region: us-central1
  availability_zone: us-central1-a

auth:
  ssh_user: ubuntu

head_node_type: head

# Of the workers, the smallest that holds a whole group is kept. Delete any whose GPUs are too small.
available_node_types:
  head:
    resources: {CPU: 0} # keeps ranks off it
    node_config:
      machineType: n2-standard-4
      disks: &disks
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 400
            diskType: zones/us-central1-a/diskTypes/pd-balanced # in your zone
            sourceImage: projects/ubuntu-os-accelerator-images/global/images/family/ubuntu-accelerator-2404-amd64-with-nvidia-580
  cpu:
    resources: {CPU: 16}
    node_config: {machineType: n2-standard-16, disks: *disks}
  one-gpu: # L4, of 24 GB
    resources: {CPU: 8, GPU: 1}
    node_config:
      machineType: g2-standard-8
      <<: &gpu
        disks: *disks
        scheduling: {onHostMaintenance: TERMINATE}
  two-gpus:
    resources: {CPU: 24, GPU: 2}
    node_config: {machineType: g2-standard-24, <<: *gpu}
  four-gpus:
    resources: {CPU: 48, GPU: 4}
    node_config: {machineType: g2-standard-48, <<: *gpu}
  eight-gpus:
    resources: {CPU: 96, GPU: 8}
    node_config: {machineType: g2-standard-96, <<: *gpu}

# A folder that every node has mounted, for one cache of weights, and NCCL's network:
# weights: {path: /mnt/models}
# nccl: {interface: eth0, rdma: {adapters: mlx5}}

# For a gated model:
# file_mounts: {~/.cache/huggingface/token: ~/.cache/huggingface/token}

setup_commands:
  - cloud-init status --wait || true
  - sudo apt-get update && sudo apt-get -o DPkg::Lock::Timeout=600 install -y g++ git python3-dev python3-venv
head_setup_commands:
  - pip install google-api-python-client google-auth-httplib2 cryptography # for the autoscaler
