# Yuan2.0-51B, from its Megatron checkpoint. It replaces run_inference_server_51B.sh:
#   lockstep serve CHECKPOINT --config 51b.yaml
version: 2
model: ./checkpoint # CHECKPOINT_PATH, with any tensor and pipeline split
tokenizer: ./tokenizer # TOKENIZER_MODEL_PATH
served_model_name: yuan2-51b
tensor_parallel_size: 4 # GPUS_PER_NODE
port: 8000 # PORT
override_generation_config:
  top_k: 1 # TOP_K. temperature and top_p stand for TEMP and TOP_P
