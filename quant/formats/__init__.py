"""How a layer's weights are held: each format rounds, dequantizes, sizes and stores itself."""
