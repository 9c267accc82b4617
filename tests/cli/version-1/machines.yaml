# For `lockstep launch-config`: a CPU head and GPU workers that autoscale, on AWS.
cluster_name: lockstep
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false # a stopped instance's disk is still charged for

auth:
  ssh_user: ubuntu

head_node_type: head

# Of the workers, the smallest that holds a whole group is kept. Delete any whose GPUs are too small.
available_node_types:
  head:
    resources: {CPU: 0} # keeps ranks off it
    node_config:
      InstanceType: m6i.xlarge
      <<: &machine
        # aws ssm get-parameter --region us-east-1 --query Parameter.Value --name \
        #   /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
        ImageId: ami-0
        BlockDeviceMappings:
          - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 400, VolumeType: gp3}}
  cpu:
    resources: {CPU: 16}
    node_config: {InstanceType: m7i.4xlarge, <<: *machine}
  one-gpu: # L40S, of 48 GB
    resources: {CPU: 8, GPU: 1}
    node_config: {InstanceType: g6e.2xlarge, <<: *machine}
  four-gpus:
    resources: {CPU: 48, GPU: 4}
    node_config: {InstanceType: g6e.12xlarge, <<: *machine}
  eight-gpus:
    resources: {CPU: 192, GPU: 8}
    node_config: {InstanceType: g6e.48xlarge, <<: *machine}

# For a gated model:
# file_mounts: {~/.cache/huggingface/token: ~/.cache/huggingface/token}

setup_commands:
  - cloud-init status --wait || true
  - sudo apt-get update && sudo apt-get -o DPkg::Lock::Timeout=600 install -y g++ git python3-dev python3-venv
head_setup_commands:
  - pip install boto3 # for the autoscaler
