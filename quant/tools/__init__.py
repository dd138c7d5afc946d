"""What runs beside the server: quantize, calibrate, evaluate, doctor."""
