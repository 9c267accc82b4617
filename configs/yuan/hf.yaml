# Yuan2.0, from a Hugging Face folder. It replaces run_inference_server_hf.sh:
#   lockstep serve FOLDER --config hf.yaml
version: 2
model: ./checkpoint # HF_PATH
served_model_name: yuan2
port: 8000 # PORT
generation_config: none
override_generation_config:
  temperature: 0 # greedy, unless a request sets do_sample or a temperature
