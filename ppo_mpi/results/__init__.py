"""What is made of a finished or live run: scores, videos, ONNX files and plots."""
