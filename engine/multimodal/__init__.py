"""Pictures in prompts: their files, their tiles and their places. No PyTorch."""
