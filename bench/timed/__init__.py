"""What takes times: the operator, its gradients, the plugins, transformers and the host."""
