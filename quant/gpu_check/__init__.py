"""`python -m quant.gpu_check`: checks and times the triton back end. No Ray, no download."""
