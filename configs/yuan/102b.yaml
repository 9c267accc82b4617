# Yuan2.0-102B, from its Megatron checkpoint. It replaces run_inference_server_102B.sh:
#   lockstep serve CHECKPOINT --config 102b.yaml
version: 2
model: ./checkpoint # CHECKPOINT_PATH, with any tensor and pipeline split
tokenizer: ./tokenizer # TOKENIZER_MODEL_PATH
served_model_name: yuan2-102b
tensor_parallel_size: 8 # GPUS_PER_NODE
port: 8000 # PORT
override_generation_config:
  top_k: 1 # TOP_K. temperature and top_p stand for TEMP and TOP_P
