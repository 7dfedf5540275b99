"""ONNX files, TensorRT plans and Triton repositories, each verified as it is written."""
