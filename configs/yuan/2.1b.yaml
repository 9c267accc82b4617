# Yuan2.0-2.1B, from its Megatron checkpoint. It replaces run_inference_server_2.1B.sh:
#   lockstep serve CHECKPOINT --config 2.1b.yaml
version: 2
model: ./checkpoint # CHECKPOINT_PATH, with any tensor and pipeline split
tokenizer: ./tokenizer # TOKENIZER_MODEL_PATH
served_model_name: yuan2-2.1b
tensor_parallel_size: 1 # GPUS_PER_NODE
port: 8000 # PORT
override_generation_config:
  top_k: 5
