"""From pixels to vectors, through ONNX graphs. Nothing here needs torch."""
